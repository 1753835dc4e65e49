"""Averages the weights of several checkpoints, one tensor at a time.

An average is stored like a checkpoint, but has no optimizer state, and lists its steps in `State.averaged`. It is
written first and validated afterwards, and `record_validation` then adds its scores.

Beside its weights, a checkpoint holds its "job", the TOML file of the run's settings, and its "assets", the model's
small files such as a vocabulary. Its "base" is the frozen tensors that `checkpoint.exclude` left out of it. The base is
stored elsewhere, and the `--base` flag says where if it has moved.
"""

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tomlkit
import torch
from torch import Tensor

from accel_asr import scoring
from accel_asr.checkpoint.base import locate_base, weights_with_base
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import Checkpoint, CheckpointContents, write_checkpoint
from accel_asr.checkpoint.ranking import has_no_rates
from accel_asr.checkpoint.state import STATE_FILE, Blend, DamagedError, Excluded, State
from accel_asr.checkpoint.store import Warn, rank_checkpoints, skip_damaged
from accel_asr.errors import UserError
from accel_asr.job.schema import BaseWeight
from accel_asr.job.source import JobSource
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

_MAX_LISTED_METRICS = 12


def choose_checkpoints(run: RunDir, count: int, metric: str | None, warn: Warn) -> list[Checkpoint]:
    """Returns up to `count` undamaged checkpoints: the best by `metric`, or the latest if `metric` is None.

    Scores on different validation data cannot be compared. So a resume with new validation data restarts the ranking
    of the checkpoints, and those from before that resume are left out.
    """
    candidates = comparable_checkpoints(run, warn)
    if candidates and metric is not None:
        _require_metric(run, candidates, metric)
        candidates = rank_checkpoints(candidates, metric)
    chosen = list(itertools.islice(skip_damaged(candidates, warn), count))
    if not chosen:
        raise UserError(f"{run} has no undamaged checkpoint to average.")
    return chosen


def _require_metric(run: RunDir, checkpoints: Sequence[Checkpoint], metric: str) -> None:
    """Raises unless at least one of the checkpoints has a score for the metric."""
    all_scores = [checkpoint.state.scores for checkpoint in checkpoints]
    available = dict.fromkeys(name for scores in all_scores for name, value in scores.items() if value is not None)
    if metric in available:
        return
    # The error rates (WER, CER and MER) are all None in two cases, which the scores alone do not tell apart:
    # - The validation references have no words, so there is nothing to divide the errors by.
    # - An earlier release scored the checkpoints, and a resume under this release found that the scoring has changed
    #   in a way that affects this run. `comparable_checkpoints` then hides the old rates for good. The run can be
    #   ranked by an error rate again once it has trained on and validated a new checkpoint.
    if metric in scoring.RATES and any(map(has_no_rates, all_scores)):
        raise UserError(
            f"{run} has no {metric.upper()} to rank its checkpoints by: its validation set has no word in its "
            "references, or only an earlier release has scored it. Average the last with --last."
        )
    if not available:
        raise UserError(f"{run} has no validated checkpoint, so none can be ranked. Average the last with --last.")
    raise UserError(f'{run} has no score named "{metric}". It has {format_list(available, _MAX_LISTED_METRICS)}.')


def mean_tensors(newest_first: Sequence[LazyTensors]) -> LazyTensors:
    """Returns the mean of each tensor, which is computed when it is read."""
    return LazyTensors(
        (name, replace(newest, read=functools.partial(_mean, newest_first, name)))
        for name, newest in newest_first[0].entries.items()
    )


def _mean(newest_first: Sequence[LazyTensors], name: str) -> Tensor:
    """Returns the mean of one tensor. An integer tensor, such as a counter, keeps its newest value.

    The sum is taken in float64, since half precision would lose small values and overflow.
    """
    newest = newest_first[0][name]
    if not (newest.is_floating_point() or newest.is_complex()):
        return newest
    total = newest.to(torch.complex128 if newest.is_complex() else torch.float64, copy=True)
    for older in newest_first[1:]:
        total += older[name]
    return total.div_(len(newest_first)).to(newest.dtype)


def write_average(
    chosen: Sequence[Checkpoint], target: Path, max_shard_bytes: int, base: Path | None = None
) -> Checkpoint:
    """Writes the average of the checkpoints in place of `target`, and returns it. `base` is the `--base` flag.

    If the run has a validation set, the new average is marked `validation_due`, and the caller is to validate it. That
    work is spared if `target` already held the same average with scores: the new average then takes over those scores.
    """
    newest, *older = sorted(chosen, key=lambda checkpoint: -checkpoint.state.step)
    weights = [checkpoint.weights() for checkpoint in (newest, *older)]
    for checkpoint, tensors in zip(older, weights[1:], strict=True):
        if _model_signature(checkpoint, tensors) != _model_signature(newest, weights[0]):
            raise UserError(f"{checkpoint.path} and {newest.path} hold different models, so they cannot be averaged.")
    state = _new_average_state(
        newest.state, [checkpoint.state.step for checkpoint in chosen], _verify_base(newest, base)
    )
    job_text = _job_text_for_average(newest)
    means = mean_tensors(weights)
    contents = CheckpointContents(state, job_text, newest.assets, means.entries.items(), optimizer_state=None)
    replaced = _read_average_state(target)
    write_checkpoint(target, contents, max_shard_bytes, replace=True)
    average = Checkpoint.open(target)
    if replaced is not None and _can_reuse_scores(replaced, average):
        logger.debug("%s is unchanged, so it keeps its validation scores", target)
        return record_validation(average, replaced.model_copy(update={"blend": None}))
    return average


def write_blend(plain: Checkpoint, source: State, blend: Blend, weights: LazyTensors, shard_bytes: int) -> Checkpoint:
    """Replaces a plain average by a blend that has no scores yet. `source` is the state of what was blended."""
    if _read_average_state(plain.path) != plain.state:
        raise UserError(f"{plain.path} was replaced while its blend was validated. Run `average-best` again.")
    state = _new_average_state(source, source.weight_steps, plain.state.excluded)
    state.blend = blend
    contents = CheckpointContents(state, plain.job_text, plain.assets, weights.entries.items(), optimizer_state=None)
    write_checkpoint(plain.path, contents, shard_bytes, replace=True)
    return Checkpoint.open(plain.path)


def find_finished_blend(target: Path, chosen: Sequence[Checkpoint], requested: BaseWeight) -> Checkpoint | None:
    """Returns the average at `target` if it is already the validated outcome of this request, which took a while."""
    newest = max(chosen, key=lambda checkpoint: checkpoint.state.step)
    state = _read_average_state(target)
    if not (state and state.blend and state.blend.requested == requested and state.scores):
        return None
    if state.scoring != scoring.VERSION or not is_average_of(target, [checkpoint.state.step for checkpoint in chosen]):
        return None
    existing = Checkpoint(target, state)
    has_same_data = (state.data, state.audio) == (newest.state.data, newest.state.audio)
    is_in_same_run = existing.run == newest.run  # elsewhere, it may be another run's average of the same steps
    return existing if has_same_data and is_in_same_run and existing.job_text == _job_text_for_average(newest) else None


def _model_signature(checkpoint: Checkpoint, tensors: LazyTensors) -> object:
    """Returns a value that is equal for two checkpoints only if their weights can be averaged."""
    shapes = {name: tensor.shape for name, tensor in tensors.entries.items()}
    excluded = checkpoint.state.excluded
    base_digest = excluded.digest if excluded else None
    return shapes, checkpoint.assets, base_digest


def _verify_base(checkpoint: Checkpoint, base: Path | None) -> Excluded | None:
    """Returns the checkpoint's record of its base, with the path at which that base is now. It is None with no base.

    An average leaves out the same tensors as its checkpoints, so it would be useless if they could not be found.
    """
    excluded = checkpoint.state.excluded
    if base is None and not (excluded and excluded.stored):  # nothing is left out, or all of it is on a model hub
        return excluded
    # The tensors are not needed here, so the result is dropped. The call is made for its checks: it raises if the base
    # is missing or has other values, or if `--base` was given for a checkpoint that has no use for it.
    weights_with_base(checkpoint, base)
    assert excluded is not None
    return excluded.model_copy(update={"base": str(locate_base(checkpoint, base))})


def _new_average_state(newest: State, steps: Sequence[int], excluded: Excluded | None) -> State:
    """Returns the state of an average that has no scores yet. Most fields are those of the newest checkpoint."""
    # `data` and `audio` are hashes of each data set's rows and sound, and `reading` is the version of the code that
    # read them. With these three, `average-best` checks that it validates on the data that ranked the checkpoints.
    return State(
        step=newest.step,
        epoch=newest.epoch,
        position=newest.position,  # micro-batches done in that epoch
        data=newest.data,
        audio=newest.audio,
        reading=newest.reading,
        # Due if the run has a validation set. The keys of `data` are such as "train", "valid/dev" and "test/clean".
        validation_due=any(name.startswith("valid/") for name in newest.data),
        first_scores=newest.first_scores,  # those of the model before training, which the average should beat
        scoring=newest.scoring,  # the version of the error-rate computation that made `first_scores`
        excluded=excluded,
        base_digest=newest.base_digest,
        averaged=sorted(steps),
    )


def _job_text_for_average(checkpoint: Checkpoint) -> str:
    """Returns the checkpoint's job, but with the [decode] section that the run's own job has now.

    A resume may have changed that section since the checkpoint was saved, and the average should decode by the latest.
    """
    job = tomlkit.parse(checkpoint.job_text)
    run = checkpoint.run
    if run is not None and run.job_file.exists():
        decode = JobSource(run.job_file).table["decode"]
        if decode:
            job["decode"] = decode
    return tomlkit.dumps(job)


def _can_reuse_scores(replaced: State, average: Checkpoint) -> bool:
    """Returns whether the scores of the replaced average also hold for the new one.

    The two must have the same weights, assets and data, and this release's version of the scoring must have made the
    scores. Their jobs may differ. Two averages of the same steps differ there only in [decode], and validation takes
    its decoding method and text normaliser from the averaged checkpoints, not from that section.
    A change to any other key there, such as `beam`, is overlooked.
    """
    if not replaced.scores or replaced.scoring != scoring.VERSION:
        return False
    new = average.state
    blank_job_checksum = {average.job_file.name: ""}  # put on both sides, so that only the other files are compared
    return (
        (replaced.checksums | blank_job_checksum) == (new.checksums | blank_job_checksum)
        and replaced.averaged == new.averaged
        and replaced.data == new.data
        and replaced.audio == new.audio
    )


def record_validation(average: Checkpoint, validated: State) -> Checkpoint:
    """Stores the validation results of `validated` in the average's `state.json`, and returns the updated average."""
    state = average.state.model_copy(
        update={
            "scores": validated.scores,
            "validations": validated.validations,
            "first_scores": validated.first_scores,
            "best_checkpoint": validated.best_checkpoint,
            "blend": validated.blend,
            "scoring": scoring.VERSION,
            "validation_due": False,
        }
    )
    # Validation takes a while, and a run that is still training may have put another average in this folder meanwhile.
    # These scores would be wrong for that one, so they are then returned without being written.
    if _read_average_state(average.path) == average.state:
        average.rewrite_state(state)
    return Checkpoint(average.path, state)


def _read_average_state(path: Path) -> State | None:
    """Returns the state of the average at `path`, or None if there is no readable average."""
    try:
        state = Checkpoint.open(path).state
    except (DamagedError, NotADirectoryError):
        return None
    return state if state.averaged else None


def unchanged_files(path: Path) -> list[Path]:
    """Returns the files of the average at `path` that still match their checksums.

    accel-asr wrote these and nobody has edited them, so replacing them destroys none of the user's own work. A folder
    with any other file in it is not overwritten.
    """
    state = _read_average_state(path)
    if state is None:
        return []
    files = [path / STATE_FILE]
    for name, checksum in state.checksums.items():
        file = path / name
        if file.is_file() and disk.sha256(file) == checksum:
            files.append(file)
    return files


def is_average_of(path: Path, steps: Sequence[int]) -> bool:
    """Returns whether `path` holds an unchanged average of exactly these steps or its blend, and no other file."""
    state = _read_average_state(path)
    if state is None or state.considered_steps != sorted(steps):
        return False
    return set(path.iterdir()) <= set(unchanged_files(path))
