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

    # The monitor handles stop signals such as Ctrl-C. It starts first, since importing torch takes seconds.
    with StopMonitor() as stop_monitor:
        from accel_asr.cli.demo.walkthrough import run_demo

        raise typer.Exit(run_demo(folder, stop_monitor))
