"""Reads each step's losses and gradient norm from the device without making the loop wait for them.

Calling `.item()` after every step would leave a GPU with no queued work. So the numbers are copied to the host in
the background. A few steps later the step is counted, which means that it is added to the metrics or reported as
skipped. The device itself skips a step whose gradient is not finite, so that decision does not wait for the host.
"""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from accel_asr.checkpoint.state import State
from accel_asr.data.sampling.batches import Batch
from accel_asr.engine.transfer import PendingScalars
from accel_asr.training.fault_monitor import FaultMonitor, SkippedStep
from accel_asr.training.metric_accumulator import MetricAccumulator


class _StepValues(NamedTuple):
    grad_norm: float
    loss_scale: float
    sums: list[dict[str, float]]  # the loss and the metrics of each micro-batch


@dataclass(frozen=True)
class _PendingStep:
    """A step whose numbers may still be on their way to the host. Each list has an entry for each micro-batch."""

    step: int
    rows: list[list[int]]  # the utterances, as indices into the training corpus
    has_targets: list[bool]  # False for a filler, which only keeps a rank in step with the others
    sum_names: list[list[str]]  # such as ["loss", "loss/count", "acc", "acc/count"]
    scalars: PendingScalars  # the gradient norm, the loss scale, and then all sums in the order of `sum_names`

    def read(self) -> _StepValues:
        """Returns the step's numbers. It waits for the device if they have not arrived."""
        grad_norm, loss_scale, *flat_sums = self.scalars.read()
        values = iter(flat_sums)
        sums = [{name: next(values) for name in names} for names in self.sum_names]
        return _StepValues(grad_norm, loss_scale, sums)


class StepResults:
    """A queue of steps. Each goes to the metric accumulator, or to the fault monitor if it was skipped."""

    def __init__(self, state: State, accumulator: MetricAccumulator, faults: FaultMonitor) -> None:
        self._state = state
        self._accumulator = accumulator
        self._faults = faults
        self._pending: deque[_PendingStep] = deque()
        self.has_skipped_step = False  # whether `count_arrived` has met a skipped step, which needs `count_all`

    def add(
        self,
        micro_batches: Sequence[Batch],
        sums: Sequence[Mapping[str, Any]],
        grad_norm: Tensor | float,
        loss_scale: Tensor | float,
    ) -> None:
        """Queues the step that was just taken. `loss_scale` is that of the next step, or 0 without fp16 scaling."""
        flat_sums = [value for batch_sums in sums for value in batch_sums.values()]
        pending = _PendingStep(
            step=self._state.step,
            rows=[batch.rows for batch in micro_batches],
            has_targets=[batch.count > 0 for batch in micro_batches],
            sum_names=[list(batch_sums) for batch_sums in sums],
            scalars=PendingScalars([grad_norm, loss_scale, *flat_sums]),
        )
        self._pending.append(pending)

    def count_arrived(self) -> None:
        """Counts the steps whose numbers have arrived, without waiting and without talking to other ranks.

        It stops at a skipped step and sets `has_skipped_step`, because all ranks must report such a step together.
        The loop then has every rank call `count_all`.
        """
        while self._pending and self._pending[0].scalars.have_arrived:
            values = self._pending[0].read()
            if not math.isfinite(values.grad_norm):
                self.has_skipped_step = True
                return
            self._count_taken_step(self._pending.popleft(), values)

    def count_all(self) -> None:
        """Waits for the device, and counts every queued step. All ranks call this together."""
        started = time.perf_counter()
        self.has_skipped_step = False
        while self._pending:
            pending = self._pending.popleft()
            values = pending.read()
            if math.isfinite(values.grad_norm):
                self._count_taken_step(pending, values)
            else:
                self._count_skipped_step(pending, values)
        # The device was still working on those steps, so the wait belongs to the training time.
        self._accumulator.add_time(time.perf_counter() - started)

    def _count_taken_step(self, pending: _PendingStep, values: _StepValues) -> None:
        self._state.skipped_in_a_row = 0
        self._accumulator.add_step(values.grad_norm)
        for batch_sums, has_targets in zip(values.sums, pending.has_targets, strict=True):
            if has_targets:
                self._accumulator.add(batch_sums)

    def _count_skipped_step(self, pending: _PendingStep, values: _StepValues) -> None:
        self._accumulator.add_step(values.grad_norm)
        losses = [batch_sums["loss"] for batch_sums in values.sums]
        skipped = SkippedStep(pending.step, pending.rows, losses, values.loss_scale)
        self._faults.record_skipped_step(skipped, self._state)
