"""Chooses a run's result: the model that commands use when they are given the run's folder.

The result is the run's average of checkpoints or its best single checkpoint, whichever validates better. The "base"
in this file is the model that the run started from, whose validation scores are in `State.first_scores`. An average
that is blended with the base is the result if it beats the base.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from accel_asr import scoring
from accel_asr.checkpoint import ranking
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import DamagedError, Scores, State
from accel_asr.checkpoint.store import Warn, rank_checkpoints, read_checkpoint_settings, skip_damaged
from accel_asr.errors import UserError
from accel_asr.run_dir.layout import RunDir


@dataclass(frozen=True)
class RunResult:
    """A run's result, with what is needed to compare it with the base."""

    checkpoint: Checkpoint  # a checkpoint or the average
    metric: str  # the metric that ranks the run's checkpoints
    best_scores: Scores  # the result's scores, or the best checkpoint's if the result is an average with none

    @property
    def lost_to_base(self) -> bool:
        """Whether the result validates worse than the base, or exactly as well. It is False if either has no score."""
        base_scores = self.checkpoint.state.first_scores
        if not (self.best_scores and ranking.has_score(base_scores, self.metric)):
            return False
        return not ranking.is_better(self.best_scores, base_scores, self.metric)

    @property
    def lost_to_base_message(self) -> str:
        """A sentence with both scores, for when `lost_to_base` is true."""
        base_scores = self.checkpoint.state.first_scores
        is_tie = base_scores[self.metric] == self.best_scores.get(self.metric)
        metric = "loss" if is_tie else self.metric  # the loss decides a tie
        before = _format_value(base_scores.get(metric))
        best = _format_value(self.best_scores.get(metric))
        return f"Nothing in the run beat its base: the validation {metric} began at {before}, and its best was {best}."


def _format_value(score: float | None) -> str:
    return "not finite" if score is None else f"{score:.4g}"


def find_result(run: RunDir, warn: Warn, verify: bool = True) -> RunResult:
    """Returns the run's result. A damaged candidate gives a warning, and the next best is taken.

    With `verify=False` only the `state.json` files are read, which is fast but misses damage to the weights.
    """
    newest_first = comparable_checkpoints(run, warn)
    # A folder with only an average has nothing to rank, and may have no job to read the metric from.
    metric = read_checkpoint_settings(run).metric if newest_first else ""
    candidates = _order_candidates(newest_first, metric)
    try:
        if run.average.is_dir():
            average = Checkpoint.open(run.average)
            if not candidates or _prefers_average(average.state, candidates[0].state, newest_first[0].state, metric):
                if verify:
                    average.verify()
                best_checkpoint_scores = candidates[0].state.scores if candidates else {}
                return RunResult(average, metric, average.state.scores or best_checkpoint_scores)
    except DamagedError as error:
        if not candidates:
            raise
        warn(f"{error} That average is passed over.")
    usable = skip_damaged(candidates, warn) if verify else iter(candidates)
    best = next(usable, None)
    if best is None:
        raise UserError(f"{run} has no undamaged checkpoint.")
    return RunResult(best, metric, best.state.scores)


def _order_candidates(newest_first: Sequence[Checkpoint], metric: str) -> list[Checkpoint]:
    """Returns the checkpoints with a score, best first, and then those without one, newest first."""
    scored = rank_checkpoints(newest_first, metric)
    return scored + [checkpoint for checkpoint in newest_first if checkpoint not in scored]


def _prefers_average(average: State, best: State, newest: State, metric: str) -> bool:
    """Returns whether the average is at least as good as the best checkpoint. `newest` is the newest checkpoint."""
    # A resume restarts the ranking at step `ranked_after` if, for example, the validation data has changed. An average
    # from before that cannot be compared with the checkpoints that have been saved since.
    predates_ranking = average.step <= newest.ranked_after < newest.step
    if average.validation_due or predates_ranking:  # `validation_due`: the average has not been validated yet
        return False
    # A blend gives up a little on the validation set to forget less, so it need not beat the checkpoints in it.
    is_above_base = not average.base_scores or ranking.is_better(average.scores, average.base_scores, metric)
    if average.base_weight > 0 and best.step in average.considered_steps and is_above_base:
        return True
    best_scores = _scores_comparable_with_average(average, best, newest, metric)
    has_metric = ranking.has_score(average.scores, metric) or ranking.has_score(best_scores, metric)
    if average.scores and best_scores and has_metric:
        return not ranking.is_better(best_scores, average.scores, metric)
    return best.step <= average.step  # with no scores to compare, the average wins unless training has moved past it


def _scores_comparable_with_average(average: State, best: State, newest: State, metric: str) -> Scores:
    """Returns the best checkpoint's scores, or an empty dict if they cannot be compared with the average's.

    Releases can differ in how they compute error rates, so each state records its version of that in `scoring`.
    """
    if average.best_checkpoint and average.best_checkpoint.step == best.step:
        return average.best_checkpoint.scores  # it was scored again, together with the average
    # The version is that of `newest`, not of `best`. A resume leaves older rates in the ranking only if both versions
    # score this run alike, so all ranked rates count as being of the newest checkpoint's version.
    if metric in scoring.RATES and average.scoring != newest.scoring:
        return {}
    return best.scores
