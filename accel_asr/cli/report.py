"""`accel-asr report`: writes an HTML page about one or more runs, without loading torch."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Verbose
from accel_asr.engine import launcher
from accel_asr.utils.terminal import show


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The runs to show, side by side.")],
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="FILE", help="Write to this file: a new one, or an earlier report."),
    ] = Path("report.html"),
    audio: Annotated[bool, typer.Option(help="Put the audio of the worst utterances into the page.")] = True,
    verbose: Verbose = False,
) -> None:
    """Write one HTML page of curves, settings and errors, which works offline."""
    if launcher.global_rank() != 0:  # under a launcher every rank runs this command, and one is enough
        return
    from accel_asr.reporting.report import write_report

    show(write_report(runs, output, audio))
