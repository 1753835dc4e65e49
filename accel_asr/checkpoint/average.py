"""Averaging checkpoints, tensor by tensor."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tomlkit
import torch
from torch import Tensor

from accel_asr import scoring
from accel_asr.checkpoint.base import locate_base, weights_with_base
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import Checkpoint, CheckpointContents, write_checkpoint
from accel_asr.checkpoint.ranking import has_no_rates
from accel_asr.checkpoint.state import STATE_FILE, DamagedError, State
from accel_asr.checkpoint.store import Warn, rank_checkpoints, skip_damaged
from accel_asr.errors import UserError
from accel_asr.job.source import JobSource
from accel_asr.run_dir.layout import JOB_FILE, RunDir
from accel_asr.utils import disk
from accel_asr.utils.text import format_list


def choose_checkpoints(run: RunDir, count: int, metric: str | None, warn: Warn) -> list[Checkpoint]:
    """Up to `count` sound checkpoints: the best by `metric`, or the last if there is none."""
    candidates = comparable_checkpoints(run, warn)
    if candidates and metric is not None:
        known = dict.fromkeys(
            name for one in candidates for name, value in one.state.scores.items() if value is not None
        )
        lacks_rates = any(has_no_rates(checkpoint.state.scores) for checkpoint in candidates)
        if lacks_rates and metric in scoring.RATES and metric not in known:
            raise UserError(
                f"{run} has no {metric.upper()} to rank its checkpoints by: its validation set has no word in its "
                "references, or only an earlier release has scored it. Average the last with --last."
            )
        if not known:
            raise UserError(f"{run} has no validated checkpoint, so none can be ranked. Average the last with --last.")
        if metric not in known:
            raise UserError(f'{run} has no score named "{metric}". It has {format_list(known, 12)}.')
        candidates = rank_checkpoints(candidates, metric)
    chosen = list(itertools.islice(skip_damaged(candidates, warn), count))
    if not chosen:
        raise UserError(f"{run} has no sound checkpoint to average.")
    return chosen


def mean_tensors(newest_first: Sequence[Mapping[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Summed in float64, since half precision would lose small values and overflow. Counters are not averaged."""
    for name, newest in newest_first[0].items():
        if not (newest.is_floating_point() or newest.is_complex()):
            yield name, newest
            continue
        total = newest.to(torch.complex128 if newest.is_complex() else torch.float64, copy=True)
        for other in newest_first[1:]:
            total += other[name].to(total.dtype)
        yield name, (total / len(newest_first)).to(newest.dtype)


def write_average(
    chosen: Sequence[Checkpoint], target: Path, max_shard_bytes: int, base: Path | None = None
) -> Checkpoint:
    """Replaces the target. Where the run has a validation set, the average's own validation is then due."""
    newest, *older = sorted(chosen, key=lambda checkpoint: -checkpoint.state.step)
    weights = [checkpoint.weights() for checkpoint in (newest, *older)]
    for checkpoint, tensors in zip(older, weights[1:], strict=True):
        if _identity(checkpoint, tensors) != _identity(newest, weights[0]):
            raise UserError(f"{checkpoint.path} and {newest.path} hold different models, so they cannot be averaged.")
    excluded = newest.state.excluded
    if base or (excluded and excluded.stored):
        weights_with_base(newest, base)  # an average without its base would be of no use
        excluded = excluded and excluded.model_copy(update={"base": str(locate_base(newest, base))})
    state = State(
        step=newest.state.step,
        epoch=newest.state.epoch,
        position=newest.state.position,
        data=newest.state.data,
        audio=newest.state.audio,
        reading=newest.state.reading,
        validation_due=any(name.startswith("valid/") for name in newest.state.data),
        first_scores=newest.state.first_scores,
        scoring=newest.state.scoring,
        excluded=excluded,
        averaged=sorted(checkpoint.state.step for checkpoint in chosen),
    )
    contents = CheckpointContents(state, _job_text(newest), newest.assets, mean_tensors(weights), None)
    earlier = _average_at(target)
    write_checkpoint(target, contents, max_shard_bytes, replace=True)
    written = Checkpoint.open(target)
    is_validated = earlier and earlier.scores and earlier.scoring == scoring.VERSION
    if earlier and is_validated and _what_scores_depend_on(earlier) == _what_scores_depend_on(written.state):
        return record_validation(written, earlier)
    return written


def _what_scores_depend_on(average: State) -> object:
    files = {name: checksum for name, checksum in average.checksums.items() if name != JOB_FILE}
    return files, average.averaged, average.data, average.audio


def record_validation(average: Checkpoint, validated: State) -> Checkpoint:
    """Stores in the average the scores that `validated` holds."""
    fields = {name: getattr(validated, name) for name in ("scores", "validations", "first_scores", "best_checkpoint")}
    state = average.state.model_copy(update={**fields, "scoring": scoring.VERSION, "validation_due": False})
    if _average_at(average.path) == average.state:  # a live run may have written its own since
        average.rewrite_state(state)
    return Checkpoint(average.path, state)


def _job_text(checkpoint: Checkpoint) -> str:
    """With the way to decode that the run has now: a resume may have changed it since."""
    job = tomlkit.parse(checkpoint.job_text)
    if checkpoint.run and checkpoint.run.job_file.exists():
        job.update({"decode": decode} if (decode := JobSource(checkpoint.run.job_file).table["decode"]) else {})
    return tomlkit.dumps(job)


def _identity(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> object:
    excluded = checkpoint.state.excluded
    return {name: tensor.shape for name, tensor in tensors.items()}, checkpoint.assets, excluded and excluded.digest


def _average_at(path: Path) -> State | None:
    try:
        state = Checkpoint.open(path).state
    except (DamagedError, NotADirectoryError):
        return None
    return state if state.averaged else None


def unchanged_files(path: Path) -> list[Path]:
    """The files of an average that are as they were written."""
    if (state := _average_at(path)) is None:
        return []
    files = {path / name: checksum for name, checksum in state.checksums.items()}
    return [path / STATE_FILE, *(file for file in files if file.is_file() and disk.sha256(file) == files[file])]


def is_average_of(path: Path, steps: Sequence[int]) -> bool:
    """Whether it holds an untouched average of those steps, and nothing else."""
    state = _average_at(path)
    return state is not None and state.averaged == sorted(steps) and set(path.iterdir()) <= set(unchanged_files(path))
