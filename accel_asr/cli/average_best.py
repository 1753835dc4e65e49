"""`accel-asr average-best`: averages the weights of a run's best checkpoints, and validates the average."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Base, Overrides, Run, Verbose
from accel_asr.utils.terminal import show, show_warning


def average_best(
    run: Run = Path(),
    count: Annotated[
        int | None, typer.Option("-n", min=1, help="Average this many. The default is checkpoint.average_best.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="Rank the checkpoints by this metric. The default is checkpoint.metric.")
    ] = None,
    last: Annotated[bool, typer.Option("--last", help="Take the latest checkpoints, not the best.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Write the average here. The default is RUN/average."),
    ] = None,
    base_weight: Annotated[
        str | None,
        typer.Option(
            metavar="W",
            help="Blend with the model that the run began with: 0 is the average, 1 is that model, and auto chooses "
            "on the validation sets. The default is checkpoint.base_weight, whose auto counts as 0 with -o.",
        ),
    ] = None,
    overrides: Overrides = None,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Average a run's best checkpoints, blend a fine-tune with its base, and validate the outcome."""
    from accel_asr.training.finish.average_best import AverageRequest, parse_base_weight, run_average_best

    request = AverageRequest(run, count, metric, last, output, base, overrides or [], parse_base_weight(base_weight))
    summary = run_average_best(request, show_warning)
    if summary:  # only the main rank gets a summary
        show(summary)
