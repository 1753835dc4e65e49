"""`accel-asr init`: writes a short job file for some data, or for a FunASR config."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Overrides, Verbose
from accel_asr.engine import launcher
from accel_asr.models.registry import FAMILIES
from accel_asr.utils.terminal import show

_FAMILY_HELP = f"Train this model family: {', '.join(FAMILIES)}, or your own as my.module:MyFamily."


def init(
    data: Annotated[Path, typer.Argument(help="A manifest, a corpus's folder, or a FunASR config.yaml.")],
    family: Annotated[str | None, typer.Option(metavar="F", help=_FAMILY_HELP)] = None,
    pretrained: Annotated[
        str | None, typer.Option(metavar="ID", help="Start from this pretrained model: a hub id or a folder.")
    ] = None,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="JOB", help="Write the job to this new file.")
    ] = Path("job.toml"),
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Write a short job that fits the data, or that translates a FunASR config."""
    if launcher.global_rank() != 0:  # under a launcher every rank runs this command, and one is enough
        return
    from accel_asr.cli.init.draft import write_job

    show(write_job(data, family, pretrained, output, overrides or []))
