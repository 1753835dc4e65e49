"""`train` and `resume`. Each returns its exit code."""

import tomllib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from accel_asr.engine.ranks import Ranks
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.job.placeholder import DEVICE, device_setting
from accel_asr.job.source import JobSource, flatten
from accel_asr.job.values import absolute
from accel_asr.models.registry import resolve_job
from accel_asr.run_dir.consent import resume_command
from accel_asr.run_dir.layout import RunDir, run_of_checkpoint
from accel_asr.training.resume.start_plan import StartPlan, open_checkpoint, open_job
from accel_asr.training.setup.session import StartFlags, Training
from accel_asr.utils.terminal import show


def train(source: JobSource, options: StartFlags, stop_monitor: StopMonitor) -> int:
    job = resolve_job(source)
    device: str = job.train.device
    run = RunDir(job.output_dir)
    if DEVICE not in source.given and run.checkpoint_steps():  # a resume may have set it
        device = device_setting([], run.job_file)
    return _start(lambda stack: open_job(job, source, device, stack), device, options, stop_monitor)


def resume(path: Path, overrides: Sequence[str], options: StartFlags, stop_monitor: StopMonitor) -> int:
    path = absolute(path)
    run = run_of_checkpoint(path.resolve()) or RunDir(path)  # a run's own job holds the overrides of earlier resumes
    device = device_setting(overrides, run.job_file)
    overrides = [*overrides, f"{DEVICE}={device}"]
    return _start(lambda stack: open_checkpoint(path, overrides, stack), device, options, stop_monitor)


def _start(
    decide: Callable[[ExitStack], StartPlan], device: str, options: StartFlags, stop_monitor: StopMonitor
) -> int:
    with closing(Ranks(device)) as ranks, ExitStack() as stack:
        opening = ranks.on_main(lambda: decide(stack))
        if not opening.finished or options.exclude or options.base:
            return Training(opening, options, ranks, stop_monitor, stack).run()
        if ranks.is_main:
            job = tomllib.loads(opening.job_text)
            run, length = job["output_dir"], "steps" if "steps" in job["train"] else "epochs"
            length = "patience" if opening.record.reason == "train.patience" else length
            show(
                f"{run} is finished, at step {opening.record.step}. To train it further:\n"
                f"  accel-asr {resume_command(Path(run), flatten(job))} --set train.{length}=MORE"
            )
        return 0
