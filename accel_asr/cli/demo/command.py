"""`accel-asr demo`: shows the whole workflow on a small corpus of synthetic speech."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Verbose


def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="The folder to write the corpus, the job and the run to.")
    ] = Path("demo"),
    verbose: Verbose = False,
) -> None:
    """Synthesize a small corpus, then train, average and transcribe."""
    from accel_asr.engine.stop_monitor import StopMonitor

    # Importing torch takes seconds, so signals are handled from before that.
    with StopMonitor() as stop_monitor:
        from accel_asr.cli.demo.walkthrough import run_demo

        raise typer.Exit(run_demo(folder, stop_monitor))
