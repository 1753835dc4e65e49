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
            help="Write this format, such as hf, peft or sherpa-onnx. The default is the first that the model's family "
            "offers. If the family does not offer it, the error lists those that it does.",
        ),
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise the weights to 8 bits, for sherpa-onnx, onnx or ctranslate2.")
    ] = False,
    valid: Annotated[
        Path | None,
        typer.Option(
            metavar="MANIFEST",
            help="Check a sherpa-onnx export, and score an int8 one, on this data. Only utterances of up to 30 s "
            "are taken. The default is the run's validation set.",
        ),
    ] = None,
    overrides: Overrides = None,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Write a model, or its LoRA adapter, for another runtime."""
    from accel_asr.exporting.folder import export_model
    from accel_asr.exporting.request import ExportRequest

    summary = export_model(ExportRequest(model, format_name, output, overrides or [], base, int8, valid))
    if summary:  # only the main rank gets a summary
        show(summary)
