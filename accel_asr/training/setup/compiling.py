"""Decides what `train.compile` means on this engine and device, and warms the compiler up.

Only the model's repeated blocks, such as its encoder layers, are compiled. The same job must run on any machine. So
where compiling or CUDA graphs are not possible, training takes the slower path and says why.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.plan import BatchPlan
from accel_asr.data.sampling.shapes import PaddedShapes
from accel_asr.data.sampling.worst_case import WorstCaseBatch
from accel_asr.engine import compiling
from accel_asr.engine.base import Engine
from accel_asr.engine.devices import find_triton_problem
from accel_asr.errors import UserError
from accel_asr.job import Job, TrainSection
from accel_asr.models.family import Family
from accel_asr.training.setup import dry_run

_MAX_CUDA_GRAPH_SHAPES = 16  # each shape of micro-batch needs CUDA graphs of its own
_SHORT_AUDIO_SECONDS = 1.0


@dataclass(frozen=True)
class CompileChoice:
    compiles_blocks: bool = False
    uses_cuda_graphs: bool = False
    notes: Sequence[str] = ()  # for the user


def padded_shapes(job: Job, family: Family, plan: BatchPlan, device: torch.device) -> PaddedShapes | None:
    """Returns the shapes that micro-batches are padded to so that a GPU can reuse its kernels, or None for no padding.

    The answer does not depend on the engine, so that all engines give the same result.
    """
    if not family.has_few_shapes:  # the family cannot pad its inputs to a given shape
        return None
    if job.train.compile == "graphs":
        return PaddedShapes.of(plan, job.augment.active_speeds, family.sample_rate, _MAX_CUDA_GRAPH_SHAPES)
    if device.type == "cuda":  # without CUDA graphs, the number of shapes has no limit (None)
        return PaddedShapes.of(plan, job.augment.active_speeds, family.sample_rate, None)
    return None


def is_compiling_worthwhile(family: Family, engine: Engine, audio_hours: float) -> bool:
    """Returns whether "auto" should compile a run that has this much audio left to train on.

    It decides by the run's size and measures no speed, so that the same job always takes the same path.
    All ranks call this together.
    """
    if engine.device.type != "cpu" or engine.precision != "fp32":
        return False  # the thresholds of families are for a CPU in fp32; none has been measured on a GPU
    # `compile_hours` is the amount of audio above which the faster steps repay the time that compiling takes.
    return audio_hours >= family.compile_hours and not _why_not_compile(engine)


def choose_compiling(
    settings: TrainSection, family: Family, model: nn.Module, engine: Engine, is_worthwhile: bool
) -> CompileChoice:
    """Returns what this session compiles. `is_worthwhile` is the run's answer for `train.compile = "auto"`."""
    wanted = settings.compile
    if wanted == "auto":
        # `is_worthwhile` may have been stored by an earlier session on a CPU, so the device is checked again.
        wanted = is_worthwhile and engine.device.type == "cpu"
    if not wanted:
        return CompileChoice()
    if not family.blocks(model):
        raise UserError("train.compile has no effect: the family names no repeated blocks.")
    if reason := _why_not_compile(engine):
        return CompileChoice(notes=[f"Nothing is compiled, since {reason}."])

    note = "The repeated blocks are compiled, which takes some minutes at first."
    if wanted != "graphs":
        return CompileChoice(compiles_blocks=True, notes=[note])
    if reason := _why_no_cuda_graphs(settings, family, engine):
        return CompileChoice(compiles_blocks=True, notes=[note, f"There are no CUDA graphs, since {reason}."])
    return CompileChoice(compiles_blocks=True, uses_cuda_graphs=True, notes=[note])


def _why_not_compile(engine: Engine) -> str | None:
    """Returns the reason why some rank cannot compile, or None. All ranks call this together."""
    if engine.name == "deepspeed":
        return "DeepSpeed hooks into the blocks"
    if engine.device.type == "mps":
        return "this is an Apple GPU"
    tool = compiling.find_missing_compiler()
    local_reason = f"{tool} is not installed" if tool else find_triton_problem(engine.device)
    return engine.ranks.first_truthy(local_reason)


def _why_no_cuda_graphs(settings: TrainSection, family: Family, engine: Engine) -> str | None:
    if not family.has_few_shapes:
        return "this model's micro-batches have too many shapes"
    if engine.device.type != "cuda":
        return "this is no NVIDIA GPU"
    if engine.sharded:
        return "the weights are sharded"
    if settings.gradient_checkpointing:
        return "blocks are recomputed"
    return None


def warm_up_compiler(
    job: Job, family: Family, engine: Engine, worst_cases: Sequence[WorstCaseBatch], shapes: PaddedShapes | None
) -> float:
    """Compiles the blocks in dry-run passes, before the first step. Returns the seconds that this took."""
    started = time.perf_counter()
    largest = worst_cases[0]  # the micro-batch with the most audio in total
    batches = [largest]
    if engine.device.type == "cuda":  # short and long audio use different attention kernels, and so different code
        batches.append(max(worst_cases, key=lambda batch: batch.seconds))
        batches.append(replace(largest, seconds=min(largest.seconds, _SHORT_AUDIO_SECONDS)))
    for batch in batches:
        batch = replace(batch, rows=max(batch.rows, 2))  # torch would compile a size of 1 as a constant
        inputs = dry_run.noise_inputs(batch, job, family, engine.device, shapes)
        # The tag keeps torch's cache on disk from returning code that another job compiled for other sizes.
        cache_tag = str([value.shape for value in inputs.values() if isinstance(value, Tensor)])
        engine.compiler.warm_up(partial(_dry_run_pass, engine, inputs), cache_tag)
    engine.clear_gradients()
    return time.perf_counter() - started


def _dry_run_pass(engine: Engine, inputs: Inputs) -> None:
    with dry_run.temporary_buffers(engine.module, engine.device):
        with engine.autocast():
            loss = engine.module(**inputs).loss
        loss.backward()
    engine.module.zero_grad()  # a gradient may lie in a CUDA graph's memory, which the next pass overwrites
