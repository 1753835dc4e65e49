"""Validates the average of some checkpoints, at the end of training and for `average-best`.

A plain average becomes the run's result only if it validates at least as well as the best checkpoint. The result is
the model that other commands load when they are given the run's folder.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from accel_asr import scoring
from accel_asr.checkpoint import average
from accel_asr.checkpoint.comparable import comparable_checkpoints, without_rates
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import Blend, State, Validation
from accel_asr.checkpoint.store import (
    ignore_warning,
    rank_checkpoints,
    read_checkpoint_settings,
    retry_if_pruned,
    skip_damaged,
)
from accel_asr.data.index.corpus import Corpus
from accel_asr.inference.evaluator import EvaluationResult
from accel_asr.job import DecodeSection
from accel_asr.job.source import JobSource
from accel_asr.models.resolution import decode_settings
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.checkpoint_scorer import CheckpointScorer
from accel_asr.training.scores_report import report_scores
from accel_asr.utils.text import format_list

_MAX_LISTED_STEPS = 20


@dataclass(frozen=True)
class Average:
    """An average that has been written to disk."""

    checkpoint: Checkpoint
    metric: str | None  # the score that chose the averaged checkpoints, or None if the latest were taken
    validation_keys: Mapping[str, str]  # the [decode] settings that those checkpoints were validated with
    first_choice: Checkpoint  # the best of the averaged checkpoints, or the latest

    def decode_settings(self, scorer: CheckpointScorer) -> DecodeSection:
        """Returns the settings with which the averaged checkpoints were validated."""
        settings = scorer.job.decode.model_copy(update=self.validation_keys)
        return decode_settings(settings, scorer.family, validating=True)

    def describe(self) -> str:
        steps = self.checkpoint.state.considered_steps
        choice = f"best by {self.metric}" if self.metric else "last"
        shown_steps = format_list(steps, _MAX_LISTED_STEPS)
        return f"Averaged the {len(steps)} {choice} (steps {shown_steps}) into {self.checkpoint.path}"


def read_validation_keys(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """Returns `Average.validation_keys`. Call this before averaging, during which a live run may prune them."""
    newest = max(checkpoints, key=lambda checkpoint: checkpoint.state.step)
    decode = JobSource(newest.job_file).table["decode"]
    return {key: decode[key] for key in ("valid_method", "normalize") if key in decode}


def was_ranked_on(state: State, set_name: str, digest: str | None, audio_digest: str | None) -> bool:
    """Returns whether the checkpoint with this state was validated on a set with this name and these digests."""
    key = f"valid/{set_name}"
    if key not in state.data or state.data[key] != digest:
        return False
    # `state.data` has a digest of the rows, and `state.audio` one of the audio, which an older checkpoint may lack.
    return key not in state.audio or state.audio[key] == audio_digest


def validate_average(written: Average, scorer: CheckpointScorer, sets: Mapping[str, Corpus], step: int) -> Checkpoint:
    """Validates the average in `decode.precision`, and returns it with those scores. All ranks call this."""
    decode = written.decode_settings(scorer)
    results = scorer.score(written.checkpoint, sets, "valid", decode)
    return record_results(written.checkpoint, results, scorer, decode, step)


def record_results(
    checkpoint: Checkpoint,
    results: Mapping[str, EvaluationResult],
    scorer: CheckpointScorer,
    decode: DecodeSection,
    step: int,
    blend: Blend | None = None,
) -> Checkpoint:
    """Reports an average's validation, stores it in the average's folder, and returns the updated average."""
    report_scores(scorer.reporter, "average", step, results, checkpoint.state)
    state = checkpoint.state.model_copy()
    state.validations = [{"set": name, **result.fields} for name, result in results.items()]
    state.scores = next(iter(results.values())).scores
    state.blend = blend
    _rescore_rivals_if_outdated(state, scorer, {name: result.corpus for name, result in results.items()}, decode)
    return scorer.ranks.on_main(lambda: average.record_validation(checkpoint, state))


def _rescore_rivals_if_outdated(
    state: State, scorer: CheckpointScorer, sets: Mapping[str, Corpus], decode: DecodeSection
) -> None:
    """Scores the two models that the average is compared with again, if an earlier release scored them.

    The two are the best checkpoint, and the base, which is the model before the first step. This release computes
    error rates differently (see `scoring.VERSION`), so their stored rates cannot be compared with the average's.

    This changes `state`, which is the average's: it sets `best_checkpoint`, and the base's `first_scores`.
    """
    is_outdated, best = scorer.ranks.on_main(lambda: _find_outdated_best(scorer.run_dir))
    if not is_outdated:
        return
    state.first_scores = without_rates(state.first_scores)
    if best is None:
        return
    scorer.reporter.warn(
        "An earlier release scored the checkpoints, and scoring has changed since. "
        f"So the best one, {best.path.name}, is validated again, to compare the average with."
    )
    name, ranking_set = next(iter(sets.items()))
    result = scorer.score(best, {name: ranking_set}, "valid", decode)[name]
    state.best_checkpoint = Validation(step=best.state.step, scores=result.scores)
    if state.first_scores:  # empty if the run never scored its base
        state.first_scores = scorer.score_base(ranking_set, decode)


def _find_outdated_best(run: RunDir) -> tuple[bool, Checkpoint | None]:
    """Returns whether an earlier release scored the run's newest checkpoint, and the checkpoint to score again.

    The checkpoint to score is the best one. It is None if the scores are up to date, or if the run is not ranked by an
    error rate.
    """
    checkpoints = retry_if_pruned(run, lambda: comparable_checkpoints(run, ignore_warning))
    if not checkpoints or checkpoints[0].state.scoring == scoring.VERSION:  # the newest comes first
        return False, None
    metric = read_checkpoint_settings(run).metric
    if metric not in scoring.RATES:  # the loss and the accuracy are computed as they were
        return True, None
    return True, next(skip_damaged(rank_checkpoints(checkpoints, metric), ignore_warning), None)
