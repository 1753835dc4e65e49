"""Finds the run or the model that a path on the command line refers to.

These lookups only read, so they accept any folder that holds checkpoints. `resume` writes, and is stricter.
A job file is the TOML file of a run's settings, and names the run's folder in `output_dir`.
"""

import shlex
from pathlib import Path

from accel_asr.checkpoint.folder import Checkpoint, is_checkpoint
from accel_asr.checkpoint.result import find_result
from accel_asr.checkpoint.store import Warn
from accel_asr.errors import UserError
from accel_asr.job.source import JobSource
from accel_asr.job.values import absolute, job_path
from accel_asr.run_dir.layout import RunDir


def find_run(path: Path) -> RunDir:
    """Returns the run at `path`. For a job file, or a folder that holds one, returns the run at its `output_dir`."""
    path = absolute(path)
    run = RunDir(path)
    job_file = path if path.is_file() else run.job_file
    # A checkpoint holds a job file too, but it must not be taken for the run that this job names.
    if not _is_readable(run) and job_file.is_file() and not is_checkpoint(path):
        source = JobSource(job_file)
        output_dir = source.table.get("output_dir")
        if isinstance(output_dir, str) and output_dir.strip():
            run = RunDir(job_path(output_dir, source.folder))
    if not _is_readable(run):
        problem = "holds no checkpoints/step-*" if run.path.exists() else "does not exist"
        raise UserError(f"{run} {problem}. Give a run's folder.")
    return run


def _is_readable(run: RunDir) -> bool:
    return bool(run.checkpoint_steps()) or run.is_run()


def find_model(path: Path, warn: Warn, must_beat_base: bool = False) -> Checkpoint:
    """Returns the checkpoint or the average of checkpoints at `path`, after verifying its checksums.

    For a run's folder, returns the run's result: its average or its best checkpoint, whichever validates better. The
    base is the model that the run started from. A result that validates no better than the base gives a warning, or an
    error if `must_beat_base` is set.
    """
    if is_checkpoint(path):
        return Checkpoint.open(path).verify()
    run = RunDir(path)
    if not run.average.is_dir() and not run.checkpoint_steps():
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Give a run, a checkpoint or an average.")
    result = find_result(run, warn)
    if result.lost_to_base and must_beat_base:
        raise UserError(
            f"{path}: {result.lost_to_base_message} Use the base, or name a checkpoint in place of the run, "
            f"such as {shlex.quote(str(result.checkpoint.path))}"
        )
    if result.lost_to_base:
        warn(f"{path}: {result.lost_to_base_message}")
    return result.checkpoint
