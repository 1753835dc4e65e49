"""`accel-asr resume`: continues a run from a checkpoint, with the job that is stored there."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Base, Overrides, Verbose


def resume(
    ckpt: Annotated[
        Path, typer.Option(metavar="PATH", help="A checkpoint, or a run, whose newest intact checkpoint is used.")
    ],
    overrides: Overrides = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Reset the matching tensors and their optimizer state, in this resume only."
        ),
    ] = None,
    base: Base = None,
    allow_data_change: Annotated[
        bool,
        typer.Option(
            "--allow-data-change", help="Continue although the data or the batches changed. The epoch starts again."
        ),
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Continue a run from a checkpoint.

    With `--set output_dir=NEW`, it continues in a new folder and the old run stays as it is.
    """
    from accel_asr.engine.stop_monitor import StopMonitor
    from accel_asr.job.values import split_at_commas

    patterns = [pattern for option in exclude or [] for pattern in split_at_commas(option)]
    # The monitor handles stop signals such as Ctrl-C. It starts first, since importing torch takes seconds.
    with StopMonitor() as stop_monitor:
        from accel_asr.training import start

        flags = start.StartFlags(base.absolute() if base else None, patterns, allow_data_change)
        raise typer.Exit(start.resume(ckpt, overrides or [], flags, stop_monitor))
