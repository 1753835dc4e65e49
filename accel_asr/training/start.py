"""The entry points of `train` and `resume`: they form the process group, decide what to train, and train it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from accel_asr.engine import host
from accel_asr.engine.ranks import Ranks
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.job import Job
from accel_asr.job.changes import flat_settings
from accel_asr.job.placeholder import DEVICE, device_setting
from accel_asr.job.source import JobSource
from accel_asr.job.values import absolute
from accel_asr.models.resolution import resolve_job
from accel_asr.run_dir.consent import resume_command
from accel_asr.run_dir.layout import RunDir, run_of_checkpoint
from accel_asr.training.resume.start_plan import StartFlags, StartPlan, plan_resume, plan_train
from accel_asr.training.session import run_session
from accel_asr.utils.terminal import show


def train(source: JobSource, flags: StartFlags, stop_monitor: StopMonitor) -> int:
    """Validates a job file and trains it, or continues the run that it began. Returns the exit code."""
    return train_job(resolve_job(source), source.user_keys, flags, stop_monitor)


def train_job(job: Job, user_keys: Sequence[str], flags: StartFlags, stop_monitor: StopMonitor) -> int:
    """Trains a validated job, and returns the exit code. `user_keys` are the keys that the user has set."""
    run = RunDir(job.output_dir)
    device: str = job.train.device
    # If the user names no device, a run that continues keeps its stored one, which an earlier resume may have set.
    if DEVICE not in user_keys and run.checkpoint_steps():
        device = device_setting(overrides=[], job_file=run.job_file)
    return _start(lambda cleanup: plan_train(job, user_keys, device, cleanup), device, flags, stop_monitor)


def resume(path: Path, overrides: Sequence[str], flags: StartFlags, stop_monitor: StopMonitor) -> int:
    """Continues from the checkpoint or the run at `path`, with the overrides of `--set`. Returns the exit code."""
    path = absolute(path)
    # The run's job is preferred to the checkpoint's, since it holds the overrides of every earlier resume.
    run = run_of_checkpoint(path.resolve()) or RunDir(path)
    device = device_setting(overrides, run.job_file)
    overrides = [*overrides, f"{DEVICE}={device}"]
    return _start(lambda cleanup: plan_resume(path, overrides, cleanup), device, flags, stop_monitor)


def _start(
    make_plan: Callable[[ExitStack], StartPlan], device: str, flags: StartFlags, stop_monitor: StopMonitor
) -> int:
    """Plans a session (one launch of training) and runs it, unless the run is finished. Returns the exit code.

    `make_plan` runs on the main rank only. It locks the run's folder, and leaves the unlocking to its `ExitStack`.
    """
    host.limit_kernel_caches()
    with closing(Ranks(device)) as ranks, ExitStack() as cleanup:
        start = ranks.on_main(lambda: make_plan(cleanup))
        # Even a finished run gets a session for these two flags, so that they are not silently ignored. The session
        # loads the frozen tensors that `--base` points to, and refuses `--exclude` if no steps are left.
        if start.is_finished and not (flags.exclude or flags.base):
            if ranks.is_main:
                show(_already_finished_message(start))
            return 0
        return run_session(start, flags, ranks, stop_monitor, cleanup)


def _already_finished_message(start: StartPlan) -> str:
    job = start.job
    if start.record.reason == "train.patience":
        limiting_key = "train.patience"
    elif job.train.steps is not None:
        limiting_key = "train.steps"
    else:
        limiting_key = "train.epochs"
    return (
        f"{job.output_dir} is finished, at step {start.record.step}. To train it further:\n"
        f"  accel-asr {resume_command(job.output_dir, flat_settings(job))} --set {limiting_key}=MORE"
    )
