"""Trying the largest micro-batches before the first step, and finding the largest budget that fits."""

import gc
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from rich.filesize import decimal
from torch import Tensor

from accel_asr import optim
from accel_asr.data.extremes import Case, Extremes
from accel_asr.data.plan import slowest
from accel_asr.engine import memory
from accel_asr.engine.plain import Engine
from accel_asr.errors import UserError, is_out_of_memory
from accel_asr.job import Job
from accel_asr.job.changes import updated
from accel_asr.models.family import Family
from accel_asr.models.tensors import halvable
from accel_asr.run import rehearsal
from accel_asr.run.data import Data
from accel_asr.run.model import Model

# What "auto" leaves free. A GPU needs it for fragments and messages; a host for the peaks that are not counted, too.
_SPARE_ON_A_GPU, _SPARE_ON_A_HOST = 0.1, 0.6
_SPARE_BESIDE_GRAPHS = 0.3  # validation cannot use the memory that CUDA graphs keep
_LEAST_BATCHES = 20  # in an epoch: with fewer steps a small corpus learns slowly, however fast they are
_PRECISION = 1.05
# What torch says when no kernel of a convolution takes so large a batch, or finds room to work.
_NO_WORKSPACE = re.compile("unable to find an engine|CUDNN_STATUS_NOT_SUPPORTED")
_OTHER_WAYS = "train.gradient_checkpointing = true, a lower data.max_seconds, and FSDP or ZeRO also save memory."


@dataclass
class Trial:
    """Each rank tries alone, so running out of memory leaves no other waiting."""

    job: Job
    family: Family
    data: Data
    extremes: Extremes
    model: Model
    engine: Engine
    _room: float = 0.0  # for activations
    _kept: dict[tuple[float, int], int] = field(default_factory=dict)

    def require_fit(self) -> None:
        with self._stage(spare=0.0) as held:
            cases = self.extremes.cases(self.data.plan)
            fault = held or self._first(self._too_large, cases) or self._first(self._fails, cases)
        if fault := next(filter(None, self.engine.ranks.collect(fault)), ""):
            name = "batch_size" if self.job.data.batch_size else "batch_seconds"
            raise UserError(
                f"Out of memory in a trial, before any training: {fault}. Lower data.{name} (now "
                f'{getattr(self.job.data, name):g}) and raise train.accumulate, or set data.batch_seconds = "auto". '
                f"{_OTHER_WAYS} train.try_batches = false skips the trial."
            )

    def largest_budget(self) -> tuple[float, str]:
        """And what limits it, in words."""
        seconds = self.data.train.seconds
        low = math.ceil(max(seconds.max() / slowest(self.job.augment.active_speeds), self.family.least_seconds))
        share = self.data.plan.utterances * seconds.clip(self.family.least_seconds).mean() / _LEAST_BATCHES
        found = most = max(min(int(share), 10**6), low)
        on_a_gpu = _SPARE_BESIDE_GRAPHS if self.job.train.compile == "graphs" else _SPARE_ON_A_GPU
        with self._stage(on_a_gpu if self.engine.device.type == "cuda" else _SPARE_ON_A_HOST) as fault:
            for test in (self._too_large, self._fails):
                if not fault:
                    found, fault = self._search(test, low, found)
        outcomes = self.engine.ranks.collect((found, fault))
        if fault := next((fault for _, fault in outcomes if fault), ""):
            raise UserError(f"Out of memory with the smallest data.batch_seconds, {low}: {fault}. {_OTHER_WAYS}")
        found = min(found for found, _ in outcomes)
        return float(found), "the most that fits" if found < most else "since more would leave an epoch too few steps"

    def _search(self, test: Callable[[Case], str], low: int, high: int) -> tuple[int, str]:
        """The largest budget that passes, or why the lowest does not."""

        def fault(budget: int) -> str:
            job = updated(self.job, "data", batch_seconds=float(budget))
            return self._first(test, self.extremes.cases(self.data.replanned(job, self.family).plan))

        if not fault(high):
            return high, ""
        if why := fault(low):
            return low, why
        while high > max(low * _PRECISION, low + 1):
            middle = max(round(math.sqrt(low * high)), low + 1)
            low, high = (low, middle) if fault(middle) else (middle, high)
        return low, ""

    @staticmethod
    def _first(test: Callable[[Case], str], cases: list[Case]) -> str:
        return next(filter(None, map(test, cases)), "")

    @contextmanager
    def _stage(self, spare: float) -> Iterator[str]:
        """The device as full as training will have it between two passes. Yields why it cannot be, if so."""
        module, engine, device = self.model.module, self.engine, self.engine.device
        half = engine.frozen_type
        types = {} if half is None else dict.fromkeys(halvable(module, set(self.model.excluded_names)), half)
        # On a CPU, the weights are there already.
        free = memory.room(device) + sum(one.nbytes for one in module.parameters() if one.device == device)
        held, blocks = self._held_bytes(types), self.family.blocks(module)
        self._room = (free - held) * (1 - spare)
        if self._room <= 0:
            yield f"the weights, their gradients and the optimizer take {decimal(held)}, and {decimal(free)} is free"
            return
        try:
            with engine.checkpointing_blocks(blocks), rehearsal.stand_in_weights(module, device, types) as taken:
                size = max(int(free - self._room) - taken, 0) if device.type == "cuda" else 0
                ballast = torch.empty(size, dtype=torch.uint8, device=device)
                yield ""
                del ballast
        finally:
            if device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)  # the display shows training's peak

    def _held_bytes(self, types: dict[str, torch.dtype]) -> int:
        weights, gradients, moments = self.engine.shares
        for_training = gradients + moments * optim.moments(self.job.optim)
        return int(
            sum(
                one.numel() * types.get(name, one.dtype).itemsize * (weights + for_training * one.requires_grad)
                for name, one in self.model.module.named_parameters()
            )
        )

    def _loss(self, case: Case) -> Tensor:
        inputs = rehearsal.inputs_of(case, self.job, self.family, self.engine.device)
        with self.engine.autocast():
            return self.model.module(**inputs).loss

    def _too_large(self, case: Case) -> str:
        """Host memory runs out with no error to catch, so there a need is reckoned first, from one row and from two."""
        if self.engine.device.type == "cuda" or case.rows <= 2:
            return ""
        for rows in (1, 2):
            if (case.seconds, rows) not in self._kept:
                few = replace(case, rows=rows)
                try:
                    kept = memory.kept_for_backward(lambda: self._loss(few), self.model.module.parameters())  # noqa: B023
                except (RuntimeError, MemoryError, ValueError):  # such as batch normalisation on one row
                    return ""  # the real pass tells
                self._kept[case.seconds, rows] = kept
        one, two = (self._kept[case.seconds, rows] for rows in (1, 2))
        if (need := one + (two - one) * (case.rows - 1)) <= self._room:
            return ""
        return f"a micro-batch of {case} needs over {decimal(need)}, and has {decimal(int(self._room))}"

    def _fails(self, case: Case) -> str:
        try:
            self._loss(case).backward()
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) or _NO_WORKSPACE.search(str(error))):
                raise
        else:
            return ""
        gc.collect()
        torch.cuda.empty_cache()
        return f"a micro-batch of {case} does not fit"
