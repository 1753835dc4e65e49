"""What `train.compile` means for this run, on this engine and this device."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from accel_asr.checkpoint.state import State
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.plan import BatchPlan
from accel_asr.data.sampling.shapes import PaddedShapes
from accel_asr.data.sampling.worst_case import WorstCaseBatch
from accel_asr.engine.devices import why_no_triton
from accel_asr.engine.plain import Engine
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.training.progress import TrainingProgress
from accel_asr.training.setup import dry_run
from accel_asr.training.setup.data import Data

_GRAPH_SHAPES = 16


def batch_shapes(job: Job, family: Family, plan: BatchPlan, device: torch.device) -> PaddedShapes | None:
    """What micro-batches are padded to, if they are. That depends on no engine, so that all give the same result."""
    wants_graphs = job.train.compile == "graphs"
    if not family.has_few_shapes or not (wants_graphs or device.type == "cuda"):
        return None
    return PaddedShapes.of(plan, job.augment.active_speeds, family.sample_rate, _GRAPH_SHAPES if wants_graphs else None)


@dataclass
class Speed:
    job: Job
    family: Family
    module: nn.Module
    engine: Engine

    def choose(self, state: State, data: Data, progress: TrainingProgress, is_changed: bool) -> list[str]:
        """Sets up the engine. Returns what to tell: a job runs anywhere, on a slower path if it must."""
        engine, wanted = self.engine, self.job.train.compile
        if wanted == "auto":
            if state.step == 0 or is_changed:
                state.compile_pays = self._pays(state, data, progress)
            wanted = state.compile_pays and engine.device.type == "cpu"
        if not wanted:
            return []
        if not self.family.blocks(self.module):
            raise UserError("train.compile has no effect: the family names no repeated blocks.")
        if why := self._why_not_compile():
            return [f"Nothing is compiled, since {why}."]
        engine.compiles, notes = True, ["The repeated blocks are compiled, which takes some minutes at first."]
        if wanted == "graphs":
            why = self._why_not_replay()
            engine.replays = not why
            notes += [f"There are no CUDA graphs, since {why}."] if why else []
        return notes

    def _pays(self, state: State, data: Data, progress: TrainingProgress) -> bool:
        """By the run's size and never by a clock, so that a job always takes the same path."""
        if self.engine.device.type != "cpu" or self.engine.precision != "fp32" or math.isinf(self.family.compile_hours):
            return False  # no gain was measured there
        epochs = progress.steps_left(state) * progress.step_batches / state.epoch_batches
        hours = epochs * data.plan.utterances * float(data.train.seconds.mean()) / 3600
        return hours >= self.family.compile_hours and not self._why_not_compile()

    def _why_not_compile(self) -> str:
        from accel_asr.engine.compiling import missing_tool  # slow to load

        if self.engine.name == "deepspeed":
            return "DeepSpeed hooks into the blocks"
        if self.engine.device.type == "mps":
            return "this is an Apple GPU"
        tool = missing_tool()
        why = f"{tool} is not installed" if tool else why_no_triton(self.engine.device)
        return next(filter(None, self.engine.ranks.all_gather(why)), "")

    def _why_not_replay(self) -> str:
        reasons = {
            "this model's micro-batches have too many shapes": not self.family.has_few_shapes,
            "this is no NVIDIA GPU": self.engine.device.type != "cuda",
            "the weights are sharded": self.engine.sharded,
            "blocks are recomputed": self.job.train.gradient_checkpointing,
        }
        return next((why for why, holds in reasons.items() if holds), "")

    def warm_up(self, cases: Sequence[WorstCaseBatch], shapes: PaddedShapes | None) -> float:
        """Returns its seconds. A size of 1 would be compiled as a constant."""
        engine, started = self.engine, time.perf_counter()
        shown = [cases[0]]
        if engine.device.type == "cuda":  # short and long rows take different attention kernels, so different code
            shown += [max(cases, key=lambda case: case.seconds), replace(cases[0], seconds=min(cases[0].seconds, 1.0))]
        for case in shown:
            case = replace(case, rows=max(case.rows, 2))
            inputs = dry_run.inputs_of(case, self.job, self.family, engine.device, shapes)
            sizes = str([value.shape for value in inputs.values() if isinstance(value, Tensor)])
            engine.compiler.warm_up(partial(self._one_pass, inputs), sizes)
        engine.clear_gradients()
        return time.perf_counter() - started

    def _one_pass(self, inputs: Inputs) -> None:
        engine = self.engine
        with dry_run.spare_buffers(engine.module, engine.device):
            with engine.autocast():
                loss = engine.module(**inputs).loss
            loss.backward()
        engine.module.zero_grad()  # a gradient may lie in a CUDA graph's memory, which the next pass overwrites
