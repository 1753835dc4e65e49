"""Saving during training: copy to host memory, then write in the background."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from accel_asr.checkpoint.folder import Checkpoint, Contents, write_checkpoint
from accel_asr.checkpoint.state import State
from accel_asr.checkpoint.store import CheckpointStore
from accel_asr.engine import memory
from accel_asr.engine.plain import Engine
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.errors import RunError, reason
from accel_asr.job import CheckpointSection
from accel_asr.job.values import byte_count

RETRY_SECONDS = 60

_MOST_HOST_SHARE = 1 / 3  # of the free memory


class Journal(Protocol):
    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def sync(self) -> None:
        """Make the metrics durable: a checkpoint counts on the lines before it."""


@dataclass(frozen=True)
class CheckpointTemplate:
    """What every checkpoint of a start has in common."""

    names: Sequence[str]  # of the weights to save
    job_text: str
    assets: Mapping[str, bytes]
    in_background: bool  # from a copy in host memory; otherwise shard by shard, while training waits


def fits_a_host_copy(checkpoint_bytes: int) -> bool:
    """Whether this machine can spare the memory for saving in the background."""
    return checkpoint_bytes <= memory.free_host_bytes() * _MOST_HOST_SHARE


class Staging:
    """Host copies of the tensors. The buffers are kept, since touching fresh memory costs more than the copy.

    They are not pinned: torch rounds each pinned buffer up to a power of two, and never gives it back.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def copy(self, tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        copies = []
        for name, tensor in tensors:
            if name not in self._buffers:
                self._buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype)
            copies.append((name, self._buffers[name].copy_(tensor)))
        return copies


class Saver:
    """Every rank calls every method; only the main one writes. At most one save is in flight."""

    def __init__(
        self,
        store: CheckpointStore,
        settings: CheckpointSection,
        engine: Engine,
        constants: CheckpointTemplate,
        journal: Journal,
        stop_monitor: StopMonitor,
    ) -> None:
        self._store, self._settings, self._engine = store, settings, engine
        self._constants, self._journal, self._stop_monitor = constants, journal, stop_monitor
        self._staging = Staging(), Staging()
        self._writer = ThreadPoolExecutor(1, "saver")
        self._in_flight: Future[None] | None = None
        self._failure: str | None = None
        self._tried_at = time.monotonic()
        self.saved_step: int | None = None  # whose tensors are on disk; known to the main rank
        self.wanted = False  # asks for a save after the next step

    def is_due(self, step: int, finished_epoch: int | None) -> bool:
        """Clocks differ, so the ranks must agree on the answer."""
        every, waited = self._settings.every, time.monotonic() - self._tried_at
        return (
            self.wanted
            or every.falls_on("step", step)
            or (finished_epoch is not None and every.falls_on("epoch", finished_epoch))
            or 0 < (every.seconds or 0) <= waited
            or (self._failure is not None and waited >= RETRY_SECONDS)
        )

    def save(self, state: State) -> None:
        self._settle()
        engine, state = self._engine, state.model_copy(deep=True)
        self._tried_at, self._failure, self.wanted = time.monotonic(), None, False
        weights, moments = engine.weights(self._constants.names), engine.optimizer_state()
        if not self._constants.in_background:
            with (
                self._stop_monitor.stall_detection_paused()
            ):  # writing a shard, and syncing all of them, may take any time
                if engine.ranks.is_main:
                    self._write(state, weights, moments)
                deque(itertools.chain(weights, moments), maxlen=0)  # all ranks gather, even after a failed write
                engine.ranks.barrier()
        elif engine.ranks.is_main:
            staged = self._staging[0].copy(weights), self._staging[1].copy(moments)
            self._in_flight = self._writer.submit(self._write, state, *staged)

    def finish(self) -> None:
        """Wait for the last save. Nothing will try it again, so its failure is an error."""
        self._settle()
        self._engine.ranks.on_main(self._raise_failure)

    def close(self) -> None:
        self._writer.shutdown()

    def _settle(self) -> None:
        """The ranks keep meeting while they wait, so a slow disk is no stall but a stalled rank still is."""
        in_flight = [self._in_flight] if self._in_flight else []
        while self._engine.ranks.all_reduce_max([len(wait(in_flight, timeout=0.5).not_done)])[0]:
            self._stop_monitor.heartbeat()
        if self._in_flight is not None:
            self._in_flight.result()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise RunError(f"{self._failure} That was the last save. Once the cause is gone, resume the run.")

    def _write(
        self, state: State, weights: Iterable[tuple[str, Tensor]], moments: Iterable[tuple[str, Tensor]]
    ) -> None:
        path, constants = self._store.path(state.step), self._constants
        try:
            self._journal.sync()
            if state.step == self.saved_step:
                Checkpoint.open(path).amend(state)
            else:
                contents = Contents(state, constants.job_text, constants.assets, weights, moments)
                write_checkpoint(path, contents, byte_count(self._settings.max_shard_size))
        except OSError as error:
            self._failure = f"Could not save {path}: {reason(error)}."
            self._journal.warn(f"{self._failure} Earlier checkpoints are kept, and saving will be tried again.")
            return
        self.saved_step = state.step
        self._journal.note(f"Saved {path}")
        try:
            self._store.prune(state, self._settings)
        except OSError as error:
            self._journal.warn(f"Could not remove an old checkpoint: {reason(error)}.")
