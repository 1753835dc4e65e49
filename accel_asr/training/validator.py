"""Scores the model that is being trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from accel_asr.checkpoint.state import Scores, State, Validation
from accel_asr.data.index.corpus import Corpus
from accel_asr.engine.base import Engine
from accel_asr.inference.evaluator import Evaluator, InterruptedByStop
from accel_asr.reporting.reporter import Reporter
from accel_asr.training.scores_report import report_scores


@dataclass(frozen=True)
class Validator:
    """All ranks call each method together.

    Decoding is abandoned as soon as `should_stop` returns true. It must give the same answer on every rank.
    """

    engine: Engine
    reporter: Reporter
    valid_evaluator: Evaluator
    valid_sets: Mapping[str, Corpus]  # the scores on the first set decide which checkpoints are the best
    test_evaluator: Evaluator  # may use a slower and better decoding method
    test_sets: Mapping[str, Corpus]

    def validate(self, state: State, should_stop: Callable[[], object]) -> None:
        """Scores the validation sets, and records the scores in the state. A stop leaves the state unchanged."""
        try:
            scores = self._score_valid_sets(state.step, should_stop)
        except InterruptedByStop:
            return
        state.scores = scores
        state.validation_due = False
        if scores:  # they are empty if the run has no validation set
            state.history.append(Validation(step=state.step, scores=scores))

    def score_base(self, state: State, should_stop: Callable[[], object]) -> bool:
        """Scores the base, which is the model before the first step. Returns False if a stop interrupted that.

        The base's validation scores go into `state.first_scores`. They serve only to judge the run's final model, and
        play no part in choosing the best checkpoint.
        """
        try:
            state.first_scores = self._score_valid_sets(0, should_stop)
            if self.test_sets:
                self.reporter.say("Scoring the base on the test data, to compare the result with.")
                with self.engine.whole_model() as model:
                    results = self.test_evaluator.run_sets(model, self.test_sets, "test", should_stop)
                    report_scores(self.reporter, "base", 0, results)
        except InterruptedByStop:
            return False
        return True

    def _score_valid_sets(self, step: int, should_stop: Callable[[], object]) -> Scores:
        """Scores and reports every validation set. Returns the scores of the first, which are empty without a set."""
        if not self.valid_sets:
            return {}
        with self.engine.whole_model() as model:
            results = self.valid_evaluator.run_sets(model, self.valid_sets, "valid", should_stop)
            report_scores(self.reporter, "valid", step, results)
        return next(iter(results.values())).scores
