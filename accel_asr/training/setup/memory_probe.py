"""Trying the largest micro-batches before the first step, and finding the largest budget that fits."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from rich.filesize import decimal
from torch import Tensor

from accel_asr.data.sampling.plan import BatchPlan, slowest_speed
from accel_asr.data.sampling.shapes import PaddedShapes
from accel_asr.data.sampling.worst_case import WorstCaseBatch, WorstCaseBatches
from accel_asr.engine import launcher, memory
from accel_asr.engine.devices import explain_unsupported_mps_op
from accel_asr.engine.plain import Engine
from accel_asr.errors import UserError, found_no_kernel, is_out_of_memory
from accel_asr.job import Job
from accel_asr.job.changes import updated
from accel_asr.models.family import Family
from accel_asr.models.weights.tensors import castable_to_half
from accel_asr.training import optimizer as optim
from accel_asr.training.setup import dry_run
from accel_asr.training.setup.compiling import batch_shapes
from accel_asr.training.setup.data import Data
from accel_asr.training.setup.model import Model

# What "auto" leaves free. A GPU needs it for fragments and messages; a host for the peaks that are not counted, too.
_SPARE_ON_A_GPU, _SPARE_ON_A_HOST = 0.1, 0.6
_SPARE_BESIDE_GRAPHS = 0.3  # validation cannot use the memory that CUDA graphs keep
LEAST_STEPS = 20  # in an epoch: with fewer a small corpus learns slowly, however fast they are
_PRECISION = 1.05
_OTHER_WAYS = "train.gradient_checkpointing = true, a lower data.max_seconds, and FSDP or ZeRO also save memory."


def _budget_range(job: Job, family: Family, data: Data, step_batches: int) -> tuple[int, int]:
    """The seconds that "auto" chooses between: from the longest utterance up to what leaves an epoch enough steps."""
    seconds = data.train.seconds
    low = math.ceil(max(seconds.max() / slowest_speed(job.augment.active_speeds), family.least_seconds))
    epoch_seconds = data.plan.utterances * seconds.clip(family.least_seconds).mean()
    return low, max(min(int(epoch_seconds / (LEAST_STEPS * step_batches)), 10**6), low)


@dataclass
class MemoryProbe:
    """Each rank tries alone, so running out of memory leaves no other waiting."""

    job: Job
    family: Family
    data: Data
    extremes: WorstCaseBatches
    model: Model
    engine: Engine
    save_copy_bytes: int  # of host memory, for saving in the background
    _room: float = 0.0  # for activations
    _kept: dict[tuple[float, int], int] = field(default_factory=dict)
    _held: int = 0  # by the weights, their gradients and the optimizer
    _activation_bytes: int = 0  # on a GPU: the peak of the last budget that passed

    @property
    def step_bytes(self) -> int | None:
        """After a trial on a GPU: about how much of its memory a step takes."""
        return self._held + self._activation_bytes if self._held and self.engine.device.type == "cuda" else None

    def require_fit(self) -> None:
        with self._stage(spare=0.0) as held:
            plan = self.data.plan
            fault = held or self._first_too_large(plan) or self._first_failure(plan)
        if fault := next(filter(None, self.engine.ranks.all_gather(fault)), ""):
            name = "batch_size" if self.job.data.batch_size else "batch_seconds"
            raise UserError(
                f"Out of memory in a trial, before any training: {fault}. Lower data.{name} (now "
                f'{getattr(self.job.data, name):g}) and raise train.accumulate, or set data.batch_seconds = "auto". '
                f"{_OTHER_WAYS} train.try_batches = false skips the trial."
            )

    def largest_budget(self, step_batches: int) -> tuple[float, str]:
        """And what limits it, in words."""
        low, most = _budget_range(self.job, self.family, self.data, step_batches)
        found = most
        on_a_gpu = _SPARE_BESIDE_GRAPHS if self.job.train.compile == "graphs" else _SPARE_ON_A_GPU
        with self._stage(on_a_gpu if self.engine.device.type == "cuda" else _SPARE_ON_A_HOST) as fault:
            for test in (self._first_too_large, self._first_failure):
                if not fault:
                    found, fault = self._search(test, low, found)
        outcomes = self.engine.ranks.all_gather((found, fault))
        if fault := next((fault for _, fault in outcomes if fault), ""):
            raise UserError(f"Out of memory with the smallest data.batch_seconds, {low}: {fault}. {_OTHER_WAYS}")
        found = min(found for found, _ in outcomes)
        return float(found), "the most that fits" if found < most else "since more would leave an epoch too few steps"

    def _search(self, test: Callable[[BatchPlan], str], low: int, most: int) -> tuple[int, str]:
        """The largest budget that passes, or why the lowest does not.

        It doubles from the lowest, since each candidate's audio is first made in host memory.
        """

        def fault(budget: int) -> str:
            job = updated(self.job, "data", batch_seconds=float(budget))
            return test(self.data.replanned(job, self.family).plan)

        if why := fault(low):
            return low, why
        high = min(2 * low, most)
        while low < most and not fault(high):
            low, high = high, min(2 * high, most)
        while high > max(low * _PRECISION, low + 1):
            middle = max(round(math.sqrt(low * high)), low + 1)
            low, high = (low, middle) if fault(middle) else (middle, high)
        return low, ""

    def _cases(self, plan: BatchPlan, shapes: PaddedShapes | None) -> list[WorstCaseBatch]:
        """Shapes that are shared for CUDA graphs are larger than the budget, so the largest is tried too."""
        cases = self.extremes.cases(plan)
        if shapes is None or not shapes.adds_rows:
            return cases
        largest = max(shapes.shapes, key=lambda shape: shape.size)
        seconds = (largest.samples - 1) / self.family.sample_rate * slowest_speed(self.job.augment.active_speeds)
        return [*cases, replace(cases[0], rows=largest.rows, seconds=seconds)]

    def _first_too_large(self, plan: BatchPlan) -> str:
        if self.engine.device.type == "cuda":
            return ""
        return next(filter(None, map(self._too_large, self.extremes.cases(plan))), "")

    def _first_failure(self, plan: BatchPlan) -> str:
        device = self.engine.device
        shapes = batch_shapes(self.job, self.family, plan, device)
        before = memory.reset_peak(device)
        for case in self._cases(plan, shapes):
            if failure := self._failure(case, shapes):
                return f"a micro-batch of {case} {failure}"
        self._activation_bytes = memory.used(device) - before
        return ""

    @contextmanager
    def _stage(self, spare: float) -> Iterator[str]:
        """The device as full as training will have it between two passes. Yields why it cannot be, if so."""
        module, engine, device = self.model.module, self.engine, self.engine.device
        half = engine.frozen_type
        types = {} if half is None else dict.fromkeys(castable_to_half(module, set(self.model.excluded_names)), half)
        # On a CPU, the weights are there already.
        free = memory.free_bytes(device) + sum(one.nbytes for one in module.parameters() if one.device == device)
        if device.type != "cuda":
            free -= self.save_copy_bytes // launcher.local_ranks()
        held = self._held = self._held_bytes(types)
        blocks = self.family.blocks(module)
        self._room = (free - held) * (1 - spare)
        if self._room <= 0:
            yield f"the weights, their gradients and the optimizer take {decimal(held)}, and {decimal(free)} is free"
            return
        try:
            with engine.checkpointing_blocks(blocks), dry_run.stand_in_weights(module, device, types) as taken:
                size = max(int(free - self._room) - taken, 0) if device.type == "cuda" else 0
                ballast = torch.empty(size, dtype=torch.uint8, device=device)
                yield ""
                del ballast
        finally:
            if device.type == "cuda":
                torch.cuda.empty_cache()
            memory.reset_peak(device)  # the display shows training's peak

    def _held_bytes(self, types: dict[str, torch.dtype]) -> int:
        weights, gradients, moments = self.engine.shares
        for_training = gradients + moments * optim.moments(self.job.optim)
        return int(
            sum(
                one.numel() * types.get(name, one.dtype).itemsize * (weights + for_training * one.requires_grad)
                for name, one in self.model.module.named_parameters()
            )
        )

    def _loss(self, case: WorstCaseBatch, shapes: PaddedShapes | None = None) -> Tensor:
        inputs = dry_run.inputs_of(case, self.job, self.family, self.engine.device, shapes)
        with self.engine.autocast():
            return self.model.module(**inputs).loss

    def _too_large(self, case: WorstCaseBatch) -> str:
        """Host memory runs out with no error to catch, so there a need is reckoned first, from one row and from two."""
        if case.rows <= 2:
            return ""
        for rows in (1, 2):
            if (case.seconds, rows) not in self._kept:
                few = replace(case, rows=rows)
                try:
                    kept = memory.activation_bytes(lambda: self._loss(few), self.model.module.parameters())  # noqa: B023
                except (RuntimeError, MemoryError, ValueError, TypeError):  # such as batch normalisation on one row
                    return ""  # the real pass tells
                self._kept[case.seconds, rows] = kept
        one, two = (self._kept[case.seconds, rows] for rows in (1, 2))
        if (need := one + (two - one) * (case.rows - 1)) <= self._room:
            return ""
        return f"a micro-batch of {case} needs over {decimal(need)}, and has {decimal(int(self._room))}"

    def _failure(self, case: WorstCaseBatch, shapes: PaddedShapes | None) -> str:
        """How a real pass runs out of memory, if it does."""
        try:
            self._loss(case, shapes).backward()
        except (RuntimeError, MemoryError, TypeError) as error:
            if not (is_out_of_memory(error) or found_no_kernel(error)):
                explain_unsupported_mps_op(error)
                raise
            failure = "does not fit" if is_out_of_memory(error) else f"fails in cuDNN ({str(error).splitlines()[0]})"
        else:
            return ""
        gc.collect()
        torch.cuda.empty_cache()
        return failure
