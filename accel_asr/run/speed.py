"""What `train.compile` means for this run, on this engine and this device."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from accel_asr.checkpoint.state import State
from accel_asr.course import Course
from accel_asr.data.extremes import Case
from accel_asr.engine.plain import Engine
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.run import rehearsal
from accel_asr.run.data import Data


@dataclass
class Speed:
    job: Job
    family: Family
    module: nn.Module
    engine: Engine
    widens: bool = False  # whether micro-batches are padded to a few shapes

    def choose(self, state: State, data: Data, course: Course, is_changed: bool) -> list[str]:
        """Sets up the engine. Returns what to tell: a job runs anywhere, on a slower path if it must."""
        engine, wanted = self.engine, self.job.train.compile
        if wanted == "auto":
            if state.step == 0 or is_changed:
                state.compile_pays = self._pays(state, data, course)
            wanted = state.compile_pays and engine.device.type == "cpu"
        if not wanted:
            return []
        if not self.family.blocks(self.module):
            raise UserError("train.compile has no effect: the family names no repeated blocks.")
        if why := self._why_not_compile():
            return [f"Nothing is compiled, since {why}."]
        engine.compiles, notes = True, ["The repeated blocks are compiled, which takes a minute or two at first."]
        if wanted == "graphs":
            self.widens = self.family.has_few_shapes
            why = self._why_not_replay()
            engine.replays = not why
            notes += [f"There are no CUDA graphs, since {why}."] if why else []
        return notes

    def _pays(self, state: State, data: Data, course: Course) -> bool:
        """By the run's size and never by a clock, so that a job always takes the same path."""
        if self.engine.device.type != "cpu" or self.engine.precision != "fp32" or math.isinf(self.family.compile_hours):
            return False  # no gain was measured there
        epochs = course.steps_left(state) * course.step_batches / state.epoch_batches
        hours = epochs * data.plan.utterances * float(data.train.seconds.mean()) / 3600
        return hours >= self.family.compile_hours and not self._why_not_compile()

    def _why_not_compile(self) -> str:
        from accel_asr.engine.compiling import missing_tool  # slow to load

        if self.engine.name == "deepspeed":
            return "DeepSpeed hooks into the blocks"
        tool = next(filter(None, self.engine.ranks.collect(missing_tool())), None)
        return f"{tool} is not installed" if tool else ""

    def _why_not_replay(self) -> str:
        reasons = {
            "this model's micro-batches have too many shapes": not self.family.has_few_shapes,
            "this is no NVIDIA GPU": self.engine.device.type != "cuda",
            "the weights are sharded": self.engine.sharded,
            "blocks are recomputed": self.job.train.gradient_checkpointing,
        }
        return next((why for why, holds in reasons.items() if holds), "")

    def warm_up(self, cases: Sequence[Case]) -> float:
        """Returns its seconds. A size of 1 would be compiled as a constant."""
        engine, started = self.engine, time.perf_counter()
        inputs = rehearsal.inputs_of(
            replace(cases[0], rows=max(cases[0].rows, 2)), self.job, self.family, engine.device
        )

        def one_pass() -> None:
            with rehearsal.spare_buffers(engine.module, engine.device):
                with engine.autocast():
                    loss = engine.module(**inputs).loss
                loss.backward()

        engine.compiler.warm_up(one_pass, str([one.shape for one in inputs.values() if isinstance(one, Tensor)]))
        engine.module.zero_grad()
        engine.clear_gradients()
        return time.perf_counter() - started
