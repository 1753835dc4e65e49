"""A run's result: its average or its best checkpoint, whichever validates better."""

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
    checkpoint: Checkpoint
    metric: str
    best_scores: Scores  # its own; or the best checkpoint's, for an average that has none

    @property
    def lost_to_base(self) -> bool:
        """False where either has no score."""
        base = self.checkpoint.state.first_scores
        if not (self.best_scores and ranking.has_score(base, self.metric)):
            return False
        return not ranking.is_better(self.best_scores, base, self.metric)

    @property
    def lost_to_base_message(self) -> str:
        base, best = self.checkpoint.state.first_scores, self.best_scores
        name = "loss" if base[self.metric] == best.get(self.metric) else self.metric  # the loss decides a tie
        before, after = ("not finite" if one.get(name) is None else f"{one[name]:.4g}" for one in (base, best))
        return f"Nothing in the run beat its base: the validation {name} began at {before}, and its best was {after}."


def _prefers_average(average: State, best: State, newest: State, metric: str) -> bool:
    was_ranked_anew = average.step <= newest.ranked_after < newest.step
    if average.validation_due or was_ranked_anew:
        return False
    best_scores = best.scores
    if average.best_checkpoint and average.best_checkpoint.step == best.step:
        best_scores = average.best_checkpoint.scores
    elif metric in scoring.RATES and average.scoring != newest.scoring:
        best_scores = {}
    is_ranked = ranking.has_score(average.scores, metric) or ranking.has_score(best_scores, metric)
    if average.scores and best_scores and is_ranked:
        return not ranking.is_better(best_scores, average.scores, metric)
    return best.step <= average.step  # with no scores to compare, a later checkpoint has overtaken it


def best_first(newest_first: Sequence[Checkpoint], metric: str) -> list[Checkpoint]:
    """Those with no score come last, the newest first."""
    scored = rank_checkpoints(list(newest_first), metric)
    return scored + [checkpoint for checkpoint in newest_first if checkpoint not in scored]


def find_result(run: RunDir, warn: Warn, verify: bool = True) -> RunResult:
    """Without `verify`, it reads only the states."""
    newest_first = comparable_checkpoints(run, warn)
    metric = read_checkpoint_settings(run).metric if newest_first else ""
    candidates = best_first(newest_first, metric)
    try:
        if run.average.is_dir():
            average = Checkpoint.open(run.average)
            if not candidates or _prefers_average(average.state, candidates[0].state, newest_first[0].state, metric):
                scores = average.state.scores or (candidates[0].state.scores if candidates else {})
                return RunResult(average.verify() if verify else average, metric, scores)
    except DamagedError as error:
        if not candidates:
            raise
        warn(f"{error} That average is passed over.")
    for checkpoint in skip_damaged(candidates, warn) if verify else candidates:
        return RunResult(checkpoint, metric, checkpoint.state.scores)
    raise UserError(f"{run} has no sound checkpoint.")


def find_model(path, warn, must_beat_base=False):  # type: ignore
    from accel_asr.checkpoint import lookup

    return lookup.find_model(path, warn, must_beat_base)
