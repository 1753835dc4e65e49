"""Blends a run's average with its base, at the end of training and for `average-best`.

The base is the model before the first step. The plain average is written first. Blends are validated in memory, and
only the chosen one is written, in the average's place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from accel_asr import scoring
from accel_asr.checkpoint import average, ranking
from accel_asr.checkpoint.blend import NO_BASE, BaseWeights, read_first_weights
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import Blend, Scores, State
from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.checkpoint.weights import load_weights
from accel_asr.data.index.corpus import Corpus
from accel_asr.errors import UserError
from accel_asr.inference.evaluator import EvaluationResult
from accel_asr.job.schema import BaseWeight
from accel_asr.job.values import byte_count
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.reporting.formatting import format_scores
from accel_asr.training.checkpoint_scorer import CheckpointScorer
from accel_asr.training.finish.blend_choice import BlendChooser, Trial
from accel_asr.training.finish.run_average import Average, record_results
from accel_asr.training.setup.model import build_and_freeze, list_trained, match_first_weights

Results = Mapping[str, EvaluationResult]  # by validation set


def open_base(scorer: CheckpointScorer, state: State) -> BaseWeights:
    """Returns the base's weights, unread. All ranks call this together, and all raise if any cannot open them.

    `state` is that of one of the run's checkpoints.
    """
    base = None
    local_error = None
    try:
        base = _open_stored_or_original(scorer, state.base_digest)
    except UserError as error:
        local_error = str(error)
    if message := scorer.ranks.first_truthy(local_error):
        raise UserError(f"The weights that the run began with cannot be read, so nothing is blended. {message}")
    assert base is not None
    return base


def _open_stored_or_original(scorer: CheckpointScorer, digest: str | None) -> BaseWeights:
    """Prefers the run's own copy of the weights. `digest` is None for a run of a release that recorded none."""
    settings = scorer.job.model
    module, frozen = build_and_freeze(scorer.job, scorer.family)
    stored = BaseWeights.of(list_trained(module, frozen), read_first_weights(scorer.run_dir), new_entries={})
    if stored.digest() == digest:  # a run that trains only new tensors, such as adapters, needs no copy for this
        return stored
    warm_start = WarmStart(settings, None, scorer.reporter.warn) if settings.init_from else None
    original = match_first_weights(scorer.family, module, frozen, warm_start).base
    if digest not in (None, original.digest()):
        raise UserError(f"{settings.init_from or scorer.family.origin} has changed since the run began.")
    return original


def open_base_if_possible(scorer: CheckpointScorer, state: State, weight: BaseWeight) -> BaseWeights | None:
    """Is `open_base` for a weight that comes from the job. Returns None if there is nothing to blend with."""
    if weight == 0 or state.base_digest == NO_BASE:
        return None
    try:
        base = open_base(scorer, state)
    except UserError as error:
        scorer.reporter.warn(str(error))
        return None
    return None if base.is_empty else base


@dataclass(frozen=True)
class ChosenBlend:
    """A blend that is ready to be written."""

    blend: Blend
    source: State  # of the average or the single checkpoint that is blended
    weights: LazyTensors
    results: Results  # empty if there is no validation set


@dataclass
class Blender:
    """Finds and writes the blend of one average. All ranks call each method together."""

    written: Average
    base: BaseWeights
    scorer: CheckpointScorer
    sets: Mapping[str, Corpus]  # empty if the run cannot be validated
    _model: nn.Module | None = field(default=None, init=False)  # it is loaded once, and refilled for each blend

    def choose(self, requested: BaseWeight, may_take_best_alone: bool) -> ChosenBlend:
        """Validates the requested blend, or searches for one.

        With `may_take_best_alone`, the search blends the best checkpoint if that validates better than the average.
        """
        checkpoint = self.written.checkpoint
        blend = Blend(weight=0.0, requested=requested, considered=checkpoint.state.averaged)
        try:
            if requested == "auto":
                return self._search(blend, may_take_best_alone)
            blend.weight = requested
            tuned = checkpoint.weights()
            if not self.sets:
                return self._make_choice(blend, checkpoint.state, tuned, results={})
            results_by_weight = {requested: self._validate(tuned, requested)}
            # A blend is the run's result only if it beats the base, so the base needs a score.
            if requested < 1 and not _stored_base_scores(checkpoint.state, self.scorer.job.checkpoint.metric):
                results_by_weight[1.0] = self._validate(tuned, 1.0)
            blend.trials = _list_trials(results_by_weight)
            return self._make_choice(blend, checkpoint.state, tuned, results_by_weight[requested])
        finally:
            self._model = None

    def _search(self, blend: Blend, may_take_best_alone: bool) -> ChosenBlend:
        checkpoint = self.written.checkpoint
        metric = self.scorer.job.checkpoint.metric
        best = self.written.first_choice
        best_weights = best.weights()  # opened now, since a live run may prune it during the validation
        self.scorer.reporter.say("Trying blends with the base, which is the model before training. They forget less.")
        plain_results = self._validate(checkpoint.weights(), 0.0)
        plain_scores = next(iter(plain_results.values())).scores
        source = checkpoint
        is_comparable = best.state.scoring == scoring.VERSION and best.state.scores
        if may_take_best_alone and is_comparable and ranking.is_better(best.state.scores, plain_scores, metric):
            self.scorer.reporter.say(f"{best.path.name} validates better than the average, so its blends are tried.")
            source = best
        tuned = best_weights if source is best else checkpoint.weights()
        results_by_weight = {0.0: plain_results} if source is checkpoint else {}

        def validate(weight: float) -> Trial:
            if weight not in results_by_weight:
                results_by_weight[weight] = self._validate(tuned, weight)
            return _make_trial(weight, results_by_weight[weight], metric)

        base_scores = None
        if not self.base.has_new_layers:
            base_scores = _stored_base_scores(checkpoint.state, metric) or validate(1.0).scores[0]
        blend.weight = BlendChooser(metric, base_scores).search(validate).weight
        blend.trials = _list_trials(results_by_weight)
        if blend.weight == 0:
            self.scorer.reporter.say("Validation chose a base weight of 0, so nothing is blended.")
            return ChosenBlend(blend, checkpoint.state, LazyTensors(), plain_results)
        return self._make_choice(blend, source.state, tuned, results_by_weight[blend.weight])

    def _make_choice(self, blend: Blend, source: State, tuned: LazyTensors, results: Results) -> ChosenBlend:
        return ChosenBlend(blend, source, tuned | self.base.blend(tuned, blend.weight), results)

    def _validate(self, tuned: LazyTensors, weight: float) -> Results:
        scorer = self.scorer
        if self._model is None:
            self._model = scorer.load(self.written.checkpoint)
        load_weights(self._model, tuned | self.base.blend(tuned, weight))
        results = scorer.score_model(self._model, self.sets, "valid", self.written.decode_settings(scorer))
        for name, result in results.items():
            label = "valid" if name == "valid" else f"valid {name}"
            scorer.reporter.say(f"{label} at base weight {weight:g}: {format_scores(result.scores)}")
        return results

    def write(self, chosen: ChosenBlend, step: int) -> Checkpoint:
        """Replaces the plain average by the blend, records its scores, and returns it."""
        shard_bytes = byte_count(self.scorer.job.checkpoint.max_shard_size)
        checkpoint = self.written.checkpoint
        if chosen.blend.weight > 0:
            checkpoint = self.scorer.ranks.on_main(
                lambda: average.write_blend(checkpoint, chosen.source, chosen.blend, chosen.weights, shard_bytes)
            )
        if not chosen.results:
            return checkpoint
        decode = self.written.decode_settings(self.scorer)
        return record_results(checkpoint, chosen.results, self.scorer, decode, step, chosen.blend)


def _stored_base_scores(state: State, metric: str) -> Scores:
    """Returns the base's scores from before the first step, or none if they cannot be compared with today's."""
    is_usable = state.scoring == scoring.VERSION and ranking.has_score(state.first_scores, metric)
    return state.first_scores if is_usable else {}


def _list_trials(results_by_weight: Mapping[float, Results]) -> list[dict[str, Any]]:
    return [
        {"base_weight": weight, "set": name, **result.fields}
        for weight, results in sorted(results_by_weight.items())
        for name, result in results.items()
    ]


def _make_trial(weight: float, results: Results, metric: str) -> Trial:
    first = next(iter(results.values()))
    errors: Sequence[int] = first.count_errors(metric) if metric in scoring.RATES else ()
    return Trial(weight, [result.scores for result in results.values()], errors)
