"""The arguments and options that several commands share, as annotations for the commands' parameters."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli import diagnostics


def _enable_verbose(context: typer.Context, requested: bool) -> None:
    # `resilient_parsing` is set when Typer parses the command line only for a shell's tab completion.
    if requested and not context.resilient_parsing:
        diagnostics.enable()


# Every command declares this. The callback does all the work, so the command can ignore the parameter.
Verbose = Annotated[
    bool,
    typer.Option(
        "-v",
        "--verbose",
        callback=_enable_verbose,
        help="Print diagnostics, and the traceback of an error, on standard error.",
    ),
]
# The "job" is the TOML file that holds all settings of a run.
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a key of the job, such as train.epochs=60."),
]
# A checkpoint may omit the frozen tensors. They are then read from its "base", such as the pretrained model.
Base = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH", help="Read the tensors that checkpoints leave out from here, if their base model has moved."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Model = Annotated[
    str,
    typer.Argument(
        help="A checkpoint, an average, a pretrained model's id or folder, or a run, whose final model is used."
    ),
]
Manifest = Annotated[Path, typer.Argument(help="A manifest, in any format that training takes.")]
Run = Annotated[Path, typer.Argument(help="A run's folder, its job file, or the folder that holds the job file.")]
Data = Annotated[list[Path], typer.Argument(help="Manifests or folders, in any format that training takes.")]
OutputManifest = Annotated[Path, typer.Option("-o", "--output", metavar="MANIFEST", help="Write this JSON Lines file.")]
