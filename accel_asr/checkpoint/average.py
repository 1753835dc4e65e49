"""Averaging checkpoints, tensor by tensor."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tomlkit
import torch
from torch import Tensor

from accel_asr.checkpoint.base import locate_base, whole_weights
from accel_asr.checkpoint.folder import JOB_FILE, Checkpoint, Contents, write_checkpoint
from accel_asr.checkpoint.state import STATE_FILE, DamagedError, State
from accel_asr.checkpoint.store import Store, Warn, ranked, sound
from accel_asr.errors import UserError, listed
from accel_asr.job.source import JobSource


def choose(run: Path, count: int, metric: str | None, warn: Warn) -> list[Checkpoint]:
    """Up to `count` sound checkpoints: the best by `metric`, or the last if there is none."""
    candidates = Store(run).comparable(warn)
    if candidates and metric is not None:
        known = dict.fromkeys(
            name for one in candidates for name, value in one.state.scores.items() if value is not None
        )
        if not known:
            raise UserError(f"{run} has no validated checkpoint, so none can be ranked. Average the last with --last.")
        if metric not in known:
            raise UserError(f'{run} has no score named "{metric}". It has {listed(known, 12)}.')
        candidates = ranked(candidates, metric)
    chosen = list(itertools.islice(sound(candidates, warn), count))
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


def write_average(chosen: Sequence[Checkpoint], target: Path, max_shard_bytes: int, base: Path | None = None) -> None:
    if not is_replaceable(target):
        raise UserError(f"{target} holds files that are not an average's, so it is not replaced. Give another with -o.")
    newest, *older = sorted(chosen, key=lambda checkpoint: -checkpoint.state.step)
    weights = [checkpoint.weights() for checkpoint in (newest, *older)]
    for checkpoint, tensors in zip(older, weights[1:], strict=True):
        if _identity(checkpoint, tensors) != _identity(newest, weights[0]):
            raise UserError(f"{checkpoint.path} and {newest.path} hold different models, so they cannot be averaged.")
    excluded = newest.state.excluded
    if base or (excluded and excluded.stored):
        whole_weights(newest, base)  # an average without its base would be of no use
        excluded = excluded and excluded.model_copy(update={"base": str(locate_base(newest, base))})
    state = State(
        step=newest.state.step,
        epoch=newest.state.epoch,
        position=newest.state.position,
        data=newest.state.data,
        first_scores=newest.state.first_scores,
        excluded=excluded,
        averaged=sorted(checkpoint.state.step for checkpoint in chosen),
    )
    contents = Contents(state, _job_text(newest), newest.assets, mean_tensors(weights), None)
    write_checkpoint(target, contents, max_shard_bytes, replace=True)


def _job_text(checkpoint: Checkpoint) -> str:
    """With the way to decode that the run has now: a resume may have changed it since."""
    job = tomlkit.parse(checkpoint.job_text)
    if checkpoint.run and (checkpoint.run / JOB_FILE).exists():
        job.update({"decode": decode} if (decode := JobSource(checkpoint.run / JOB_FILE).table["decode"]) else {})
    return tomlkit.dumps(job)


def _identity(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> object:
    excluded = checkpoint.state.excluded
    return {name: tensor.shape for name, tensor in tensors.items()}, checkpoint.assets, excluded and excluded.digest


def is_replaceable(target: Path, steps: Sequence[int] | None = None) -> bool:
    """Whether it is empty, or an average and nothing else; with `steps`, an average of those."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return True
    try:
        state = Checkpoint.open(target).state
    except (DamagedError, NotADirectoryError):
        return False
    wanted = bool(state.averaged) if steps is None else state.averaged == sorted(steps)
    return wanted and all(path.name in (*state.checksums, STATE_FILE) for path in target.iterdir())
