"""Saves checkpoints during training.

Where memory allows, the tensors are copied to the host and a thread writes them while training goes on. Otherwise
training waits while they are written shard by shard. A failed save is a warning, and is tried again later.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from accel_asr.checkpoint.folder import Checkpoint, CheckpointContents, write_checkpoint
from accel_asr.checkpoint.state import State
from accel_asr.checkpoint.store import prune_checkpoints
from accel_asr.engine import memory
from accel_asr.engine.base import Engine
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.errors import RunError, reason
from accel_asr.job import CheckpointSection
from accel_asr.job.values import byte_count
from accel_asr.run_dir.layout import RunDir

RETRY_SECONDS = 60  # after a failed save

# The share of free host memory that the copy for a background save may take. It is a rule of thumb.
_MAX_HOST_SHARE = 1 / 3
_POLL_SECONDS = 0.5

NamedTensors = Iterable[tuple[str, Tensor]]


class SaveReporter(Protocol):
    """The part of `reporting.Reporter` that saving needs."""

    def note(self, text: str) -> None:
        """Writes a line to the run's log."""

    def warn(self, text: str) -> None:
        """Shows a warning, and writes it to the log."""

    def sync(self) -> None:
        """Flushes `metrics.jsonl` to the disk. A checkpoint records that file's length, so the lines must be there."""


@dataclass(frozen=True)
class SaverConfig:
    """Where, when and how checkpoints are saved."""

    run: RunDir
    settings: CheckpointSection
    in_background: bool  # never under FSDP or ZeRO, where the main rank cannot read the tensors without the others
    resumed_step: int | None = None  # the step of the checkpoint that training resumes from
    # Set if this resume has changed something, such as the data. The change then reaches a checkpoint at once, whatever
    # `checkpoint.every` says, so the next resume need not repeat `--allow-data-change` or the like.
    save_after_first_step: bool = False


@dataclass(frozen=True)
class CheckpointTemplate:
    """What stays the same in every checkpoint that this process saves."""

    weight_names: Sequence[str]  # all but those that `checkpoint.exclude` leaves out
    job_text: str
    assets: Mapping[str, bytes]  # the model family's small files, such as a vocabulary


def fits_a_host_copy(checkpoint_bytes: int) -> bool:
    """Returns whether this machine can spare the memory for saving in the background."""
    return checkpoint_bytes <= memory.free_host_bytes() * _MAX_HOST_SHARE


class HostBuffers:
    """Copies tensors to host memory. The buffers are reused, since touching fresh memory costs more than the copy.

    They are not pinned: torch rounds each pinned buffer up to a power of two, and never gives it back.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def copy(self, tensors: NamedTensors) -> list[tuple[str, Tensor]]:
        """Returns the copies, which the next call overwrites."""
        copies = []
        for name, tensor in tensors:
            if name not in self._buffers:
                self._buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype)
            copies.append((name, self._buffers[name].copy_(tensor)))
        return copies


class Saver:
    """Decides when a checkpoint is due, saves it, and prunes older ones.

    Every rank calls every method, but only the main rank writes. At most one save is in progress at a time.
    """

    def __init__(
        self,
        config: SaverConfig,
        template: CheckpointTemplate,
        engine: Engine,
        reporter: SaveReporter,
        stop_monitor: StopMonitor,
    ) -> None:
        self._config = config
        self._template = template
        self._engine = engine
        self._reporter = reporter
        self._stop_monitor = stop_monitor
        self._weight_buffers = HostBuffers()
        self._optimizer_buffers = HostBuffers()
        self._writer = ThreadPoolExecutor(1, "saver")
        self._background_save: Future[None] | None = None
        self._last_attempt_time = time.monotonic()
        self._is_save_requested = config.save_after_first_step
        # Only the main rank keeps these two up to date.
        self._failure: str | None = None  # why the last save failed
        self._saved_step = config.resumed_step  # the last step whose tensors are on disk

    def is_due(self, step: int, finished_epoch: int | None) -> bool:
        """Returns whether this rank wants to save now. The ranks' clocks differ, so they must then agree on it.

        `finished_epoch` is the epoch that this step has completed, or None in the middle of an epoch.
        """
        every = self._config.settings.every
        seconds_waited = time.monotonic() - self._last_attempt_time
        return (
            self._is_save_requested
            or every.falls_on("step", step)
            or (finished_epoch is not None and every.falls_on("epoch", finished_epoch))
            or 0 < (every.seconds or 0) <= seconds_waited  # `seconds` is None if the interval counts steps or epochs
            or (self._failure is not None and seconds_waited >= RETRY_SECONDS)
        )

    def save(self, state: State) -> None:
        """Waits for the previous save, and then saves the current step or starts saving it in the background."""
        self._wait_for_background_save()
        state = state.model_copy(deep=True)  # training goes on changing the original while a thread writes
        self._last_attempt_time = time.monotonic()
        self._failure = None
        self._is_save_requested = False
        weights = self._engine.weights(self._template.weight_names)
        optimizer_state = self._engine.optimizer_state()
        if not self._config.in_background:
            self._save_and_wait(state, weights, optimizer_state)
        elif self._engine.ranks.is_main:
            weight_copies = self._weight_buffers.copy(weights)
            optimizer_copies = self._optimizer_buffers.copy(optimizer_state)
            self._background_save = self._writer.submit(self._write, state, weight_copies, optimizer_copies)

    def finish(self) -> None:
        """Waits for the last save. Nothing will try that one again, so its failure is an error."""
        self._wait_for_background_save()
        self._engine.ranks.on_main(self._raise_failure)

    def close(self) -> None:
        self._writer.shutdown()

    def _save_and_wait(self, state: State, weights: NamedTensors, optimizer_state: NamedTensors) -> None:
        ranks = self._engine.ranks
        with self._stop_monitor.stall_detection_paused():  # writing and syncing the shards may take any time
            if ranks.is_main:
                self._write(state, weights, optimizer_state)
            # Producing a sharded tensor is a collective gather. So every rank must exhaust both iterators, and so
            # must the main rank if its write failed halfway.
            # A deque of length 0 consumes an iterator, and frees each tensor before the next one is gathered.
            deque(itertools.chain(weights, optimizer_state), maxlen=0)
            ranks.barrier()

    def _wait_for_background_save(self) -> None:
        """Makes all ranks wait until the main rank's thread has written its checkpoint.

        The stop monitor ends a run whose ranks have not communicated for too long. So the ranks poll with a collective
        call: a slow disk then does not count as a stall, but an unresponsive rank still does.
        """
        saves = [self._background_save] if self._background_save else []
        while True:
            unfinished = len(wait(saves, timeout=_POLL_SECONDS).not_done)
            unfinished_on_any_rank = self._engine.ranks.all_reduce_max([unfinished])[0]
            if not unfinished_on_any_rank:
                break
            self._stop_monitor.heartbeat()
        if self._background_save is not None:
            self._background_save.result()  # raises what the thread raised

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise RunError(f"{self._failure} That was the last save. Once the cause is gone, resume the run.")

    def _write(self, state: State, weights: NamedTensors, optimizer_state: NamedTensors) -> None:
        """Writes the checkpoint and prunes older ones.

        This step may have a checkpoint already, as when a resume finishes an interrupted validation. The tensors are
        then unchanged, so only `state.json` is written again.
        """
        run = self._config.run
        settings = self._config.settings
        path = run.checkpoint(state.step)
        try:
            self._reporter.sync()
            if state.step == self._saved_step:
                Checkpoint.open(path).rewrite_state(state)
            else:
                template = self._template
                contents = CheckpointContents(state, template.job_text, template.assets, weights, optimizer_state)
                write_checkpoint(path, contents, byte_count(settings.max_shard_size))
        except OSError as error:
            self._failure = f"Could not save {path}: {reason(error)}."
            self._reporter.warn(f"{self._failure} Earlier checkpoints are kept, and saving will be tried again.")
            return
        self._saved_step = state.step
        self._reporter.note(f"Saved {path}")
        try:
            prune_checkpoints(run, state, settings)
        except OSError as error:
            self._reporter.warn(f"Could not remove an old checkpoint: {reason(error)}.")
