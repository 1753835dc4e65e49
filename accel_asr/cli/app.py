"""Registers the commands of `accel-asr`, and runs one of them.

Every command's module is imported here. To keep `--help` quick and free of torch, those modules put their slow
imports inside the command's function.
"""

import sys
from typing import Annotated

import typer

from accel_asr import __version__
from accel_asr.cli import diagnostics, exiting
from accel_asr.cli.align import align
from accel_asr.cli.arguments import Verbose
from accel_asr.cli.audit import audit
from accel_asr.cli.average_best import average_best
from accel_asr.cli.check.command import check
from accel_asr.cli.configs import configs
from accel_asr.cli.demo.command import demo
from accel_asr.cli.evaluate import evaluate
from accel_asr.cli.export import export
from accel_asr.cli.init.command import init
from accel_asr.cli.label import label
from accel_asr.cli.pack import pack
from accel_asr.cli.report import report
from accel_asr.cli.resume import resume
from accel_asr.cli.status import status
from accel_asr.cli.train import train
from accel_asr.cli.transcribe import transcribe
from accel_asr.utils.terminal import show

# In the order that `--help` lists them. A function's name and docstring are the command's name and help.
_COMMANDS = (
    train,
    resume,
    average_best,
    evaluate,
    transcribe,
    align,
    label,
    audit,
    check,
    init,
    pack,
    export,
    status,
    report,
    demo,
    configs,
)

app = typer.Typer(
    help="Train speech recognisers. `accelerate launch -m accel_asr` takes the same commands.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in _COMMANDS:
    app.command()(command)


def _print_version(requested: bool) -> None:
    if requested:
        show(f"accel-asr {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    verbose: Verbose = False,
) -> None:
    """Declares the options that may come before the command's name. Their callbacks do the work."""


def run(arguments: list[str]) -> int:
    """Runs one command in this process, and returns its exit code."""
    with diagnostics.command_logging():
        return exiting.exit_code(lambda: app(arguments, prog_name="accel-asr"))


def main() -> None:
    """Runs the command that the process was started with, and ends the process."""
    exiting.exit_process(run(sys.argv[1:]))
