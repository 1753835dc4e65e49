"""Checks, before the first step, whether the largest micro-batches of a plan fit in memory.

The probe runs forward and backward passes on noise, while the device is as full as training will make it.
Each rank probes alone, so a rank that runs out of memory leaves no other waiting in a collective.
`batch_budget.py` uses the probe to check a job's batch size, or to choose one.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from rich.filesize import decimal
from torch import Tensor

from accel_asr.data.sampling.plan import BatchPlan, slowest_speed
from accel_asr.data.sampling.shapes import PaddedShapes
from accel_asr.data.sampling.worst_case import WorstCaseBatch
from accel_asr.engine import launcher, memory
from accel_asr.engine.base import Engine
from accel_asr.engine.devices import explain_unsupported_mps_op
from accel_asr.errors import is_missing_kernel, is_out_of_memory
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.training.optimizer import state_tensors_per_parameter
from accel_asr.training.setup import dry_run
from accel_asr.training.setup.compiling import padded_shapes
from accel_asr.training.setup.data import RunData
from accel_asr.training.setup.model import BuiltModel


@dataclass
class MemoryProbe:
    """Call `estimate` and `run` inside `filled_device`. Each returns why a plan's batches do not fit, or None."""

    job: Job
    family: Family
    data: RunData
    model: BuiltModel
    engine: Engine
    save_copy_bytes: int  # the host memory that saving in the background will take

    _static_bytes: int = field(default=0, init=False)  # the size of the weights, gradients and optimizer state
    _activation_limit: float = field(default=0.0, init=False)  # the bytes that are left for activations
    _peak_activation_bytes: int = field(default=0, init=False)  # measured for the last plan that fitted in `run`
    # The measured activation bytes of small micro-batches, by their (seconds, rows).
    _activation_bytes_cache: dict[tuple[float, int], int] = field(default_factory=dict, init=False)

    @property
    def step_bytes(self) -> int | None:
        """An estimate of the GPU memory that a step takes. None on other devices, or if nothing was probed."""
        if self.engine.device.type != "cuda" or not self._static_bytes:
            return None
        return self._static_bytes + self._peak_activation_bytes

    @contextmanager
    def filled_device(self, reserve_share: float) -> Iterator[str | None]:
        """Fills the device as training will have it between two passes.

        `reserve_share` of the memory that is then left is withheld too, as a safety margin.
        Yields None, or the reason why the model does not fit even without activations.
        """
        module = self.model.module
        device = self.engine.device
        free = self._free_bytes()
        self._static_bytes = self._count_static_bytes()
        self._activation_limit = (free - self._static_bytes) * (1 - reserve_share)
        if self._activation_limit <= 0:
            needed = decimal(self._static_bytes)
            yield f"the weights, their gradients and the optimizer take {needed}, and {decimal(free)} is free"
            return
        try:
            with (
                self.engine.checkpointing_blocks(self.family.blocks(module)),
                dry_run.stand_in_weights(module, device) as stand_in_bytes,
            ):
                # `stand_in_weights` puts only one of the repeated blocks on the device. On a GPU, one large tensor
                # takes the place of the other weights, the gradients, the optimizer's state and the reserve.
                placeholder_bytes = 0
                if device.type == "cuda":
                    placeholder_bytes = max(int(free - self._activation_limit) - stand_in_bytes, 0)
                placeholder = torch.empty(placeholder_bytes, dtype=torch.uint8, device=device)
                yield None
                del placeholder
        finally:
            if device.type == "cuda":
                torch.cuda.empty_cache()
            memory.reset_peak(device)  # the peak that users see should be that of training

    def estimate(self, plan: BatchPlan) -> str | None:
        """Estimates the plan's need of host memory from small passes, and does nothing on a CUDA device.

        Call it before `run`: a host that runs out of memory kills the process, and raises no error to catch.
        """
        if self.engine.device.type == "cuda":
            return None
        for batch in self.data.worst_case.cases(plan):
            needed = self._extrapolate_activation_bytes(batch)
            if needed is not None and needed > self._activation_limit:
                available = decimal(int(self._activation_limit))
                return f"a micro-batch of {batch} needs over {decimal(needed)}, and has {available}"
        return None

    def run(self, plan: BatchPlan) -> str | None:
        """Runs a forward and a backward pass on each of the plan's worst-case micro-batches."""
        device = self.engine.device
        shapes = padded_shapes(self.job, self.family, plan, device)
        used_before = memory.reset_peak(device)
        for batch in self._batches_to_run(plan, shapes):
            if failure := self._try_pass(batch, shapes):
                return f"a micro-batch of {batch} {failure}"
        self._peak_activation_bytes = memory.used_bytes(device) - used_before
        return None

    def _free_bytes(self) -> int:
        """Returns the memory that the model may use, counting the weights that are on the device already."""
        device = self.engine.device
        free = memory.free_bytes(device)
        free += sum(parameter.nbytes for parameter in self.model.module.parameters() if parameter.device == device)
        # Without a CUDA device, the model shares the host's memory with the copy that is saved in the background. The
        # ranks of a machine each leave an equal part of the room for that copy.
        if device.type != "cuda":
            free -= self.save_copy_bytes // launcher.local_world_size()
        return free

    def _count_static_bytes(self) -> int:
        """Returns the bytes of weights, gradients and optimizer state on this rank. FSDP and ZeRO shard some."""
        weight_share, gradient_share, optimizer_share = self.engine.memory_fractions
        training_share = gradient_share + optimizer_share * state_tensors_per_parameter(self.job.optim)
        total = 0.0
        for parameter in self.model.module.parameters():
            total += parameter.nbytes * (weight_share + training_share if parameter.requires_grad else weight_share)
        return int(total)

    def _batches_to_run(self, plan: BatchPlan, shapes: PaddedShapes | None) -> list[WorstCaseBatch]:
        """Returns the plan's micro-batches that need the most memory.

        CUDA graphs pad a micro-batch with extra rows, which can make it larger than any in the plan. So with them, the
        largest padded shape is added.
        """
        batches = self.data.worst_case.cases(plan)
        if shapes is None or not shapes.adds_rows:
            return batches
        largest = max(shapes.shapes, key=lambda shape: shape.size)
        # `noise_inputs` divides these seconds by the slowest speed, so they are multiplied by it here. The noise then
        # is one sample shorter than the shape, so that rounding cannot make it too long for that shape.
        seconds = (largest.samples - 1) / self.family.sample_rate * slowest_speed(self.job.augment.active_speeds)
        return [*batches, replace(batches[0], rows=largest.rows, seconds=seconds)]

    def _forward(self, batch: WorstCaseBatch, shapes: PaddedShapes | None = None) -> Tensor:
        inputs = dry_run.noise_inputs(batch, self.job, self.family, self.engine.device, shapes)
        with self.engine.autocast():
            return self.model.module(**inputs).loss

    def _extrapolate_activation_bytes(self, batch: WorstCaseBatch) -> int | None:
        """Returns the batch's activation bytes, from passes on one row and on two. None if that is not possible."""
        if batch.rows <= 2:  # measuring two rows would be as risky as running the batch itself
            return None
        try:
            one_row = self._measure_activation_bytes(replace(batch, rows=1))
            two_rows = self._measure_activation_bytes(replace(batch, rows=2))
        except (RuntimeError, MemoryError, ValueError, TypeError):  # batch normalisation refuses one row, for example
            return None
        return one_row + (two_rows - one_row) * (batch.rows - 1)

    def _measure_activation_bytes(self, batch: WorstCaseBatch) -> int:
        key = (batch.seconds, batch.rows)
        if key not in self._activation_bytes_cache:
            parameters = self.model.module.parameters()
            self._activation_bytes_cache[key] = memory.activation_bytes(lambda: self._forward(batch), parameters)
        return self._activation_bytes_cache[key]

    def _try_pass(self, batch: WorstCaseBatch, shapes: PaddedShapes | None) -> str | None:
        """Runs one forward and backward pass. Returns how it ran out of memory, or None if it succeeded."""
        try:
            self._forward(batch, shapes).backward()
            return None
        except (RuntimeError, MemoryError, TypeError) as error:  # an Apple GPU raises TypeError for float64
            if is_out_of_memory(error):
                failure = "does not fit"
            elif is_missing_kernel(error):  # cuDNN says this of a batch that is too large for its kernels
                failure = f"fails in cuDNN ({str(error).splitlines()[0]})"
            else:
                explain_unsupported_mps_op(error)
                raise
        # The error's traceback held the tensors of the failed pass, so they can be freed only here.
        gc.collect()
        torch.cuda.empty_cache()
        return failure
