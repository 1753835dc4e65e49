"""`train` and `resume`. Each returns its exit code."""

import shlex
import tomllib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from accel_asr.engine.ranks import Ranks
from accel_asr.engine.watch import Watch
from accel_asr.job.source import JobSource
from accel_asr.job.values import absolute
from accel_asr.models.registry import resolve_job
from accel_asr.reporting.terminal import show
from accel_asr.run.opening import Opening, open_checkpoint, open_job
from accel_asr.run.training import Options, Training


def train(source: JobSource, options: Options, watch: Watch) -> int:
    job = resolve_job(source)
    return _start(lambda stack: open_job(job, source, stack), options, watch)


def resume(path: Path, overrides: Sequence[str], options: Options, watch: Watch) -> int:
    return _start(lambda stack: open_checkpoint(absolute(path), overrides, stack), options, watch)


def _start(decide: Callable[[ExitStack], Opening], options: Options, watch: Watch) -> int:
    with closing(Ranks()) as ranks, ExitStack() as stack:
        opening = ranks.on_main(lambda: decide(stack))
        if not opening.finished or options.exclude or options.base:
            return Training(opening, options, ranks, watch, stack).run()
        if ranks.is_main:
            job = tomllib.loads(opening.job_text)
            run, length = job["output_dir"], "steps" if "steps" in job["train"] else "epochs"
            length = "patience" if opening.record.reason == "train.patience" else length
            show(
                f"{run} is finished, at step {opening.record.step}. To train it further:\n"
                f"  accel-asr resume --ckpt {shlex.quote(run)} --set train.{length}=MORE"
            )
        return 0
