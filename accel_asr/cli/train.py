"""`accel-asr train`: trains a job, or continues the run that the job began."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Base, Overrides, Verbose


def train(
    job: Annotated[Path, typer.Argument(help="The job's TOML file.")],
    overrides: Overrides = None,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Train a job, or continue the run that it began."""
    from accel_asr.engine.stop_monitor import StopMonitor
    from accel_asr.job.source import JobSource

    source = JobSource(job, overrides or [])
    # The monitor handles stop signals such as Ctrl-C. It starts first, since importing torch takes seconds.
    with StopMonitor() as stop_monitor:
        from accel_asr.training import start

        flags = start.StartFlags(base.absolute() if base else None)
        raise typer.Exit(start.train(source, flags, stop_monitor))
