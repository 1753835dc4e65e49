"""`accel-asr export`: writes a model as a folder that another runtime can load."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Base, Model, Overrides, Verbose
from accel_asr.utils.terminal import show


def export(
    model: Model,
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="DIR", help="Write to this folder: a new one, or an earlier export."),
    ],
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="F",
            help="Write this format, such as hf, peft or onnx. The default is the first that the model's family "
            "offers. If the family does not offer it, the error lists those that it does.",
        ),
    ] = None,
    overrides: Overrides = None,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Write a model, or its LoRA adapter, for another runtime."""
    from accel_asr.export.folder import export_model

    summary = export_model(model, format_name, output, overrides or [], base)
    if summary:  # only the main rank gets a summary
        show(summary)
