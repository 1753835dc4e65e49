"""A run's result: its average or its best checkpoint, whichever validates better."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from accel_asr import scoring
from accel_asr.checkpoint import ranking
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import DamagedError, Scores, State
from accel_asr.checkpoint.store import (
    AVERAGE,
    CheckpointStore,
    Warn,
    checkpoint_settings,
    is_checkpoint,
    ranked,
    verified,
)
from accel_asr.errors import UserError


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
    scored = ranked(list(newest_first), metric)
    return scored + [checkpoint for checkpoint in newest_first if checkpoint not in scored]


def result_of(run: Path, warn: Warn, verify: bool = True) -> RunResult:
    """Without `verify`, it reads only the states."""
    newest_first = comparable_checkpoints(run, warn)
    metric = checkpoint_settings(run).metric if newest_first else ""
    candidates = best_first(newest_first, metric)
    try:
        if (run / AVERAGE).is_dir():
            average = Checkpoint.open(run / AVERAGE)
            if not candidates or _prefers_average(average.state, candidates[0].state, newest_first[0].state, metric):
                scores = average.state.scores or (candidates[0].state.scores if candidates else {})
                return RunResult(average.verify() if verify else average, metric, scores)
    except DamagedError as error:
        if not candidates:
            raise
        warn(f"{error} That average is passed over.")
    for checkpoint in verified(candidates, warn) if verify else candidates:
        return RunResult(checkpoint, metric, checkpoint.state.scores)
    raise UserError(f"{run} has no sound checkpoint.")


def find_model(path: Path, warn: Warn, must_beat_base: bool = False) -> Checkpoint:
    """A checkpoint or an average; for a run, its result."""
    if is_checkpoint(path):
        return Checkpoint.open(path).verify()
    if not (path / AVERAGE).is_dir() and not CheckpointStore(path).steps():
        fault = "holds no checkpoint" if path.exists() else "does not exist"
        raise UserError(f"{path} {fault}. Give a run, a checkpoint or an average.")
    result = result_of(path, warn)
    if result.lost_to_base and must_beat_base:
        raise UserError(
            f"{path}: {result.lost_to_base_message} Use the base, or name a checkpoint in place of the run, "
            f"such as {shlex.quote(str(result.checkpoint.path))}"
        )
    if result.lost_to_base:
        warn(f"{path}: {result.lost_to_base_message}")
    return result.checkpoint
