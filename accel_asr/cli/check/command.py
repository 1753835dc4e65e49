"""`accel-asr check`: prints every problem of a job's data, or of one manifest, with statistics of the usable rows."""

import json
from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import AsJson, Overrides, Verbose
from accel_asr.cli.streams import stdout_to_stderr
from accel_asr.engine import launcher
from accel_asr.errors import UserError
from accel_asr.utils.terminal import show


def check(
    target: Annotated[
        Path, typer.Argument(metavar="JOB_OR_MANIFEST", help="A job's TOML file, a manifest, or a corpus's folder.")
    ],
    overrides: Overrides = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read the audio's headers, without decoding it.")] = False,
    clean: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a manifest of the usable rows to this new file.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Report every problem of the data, with its file and line.

    The exit code is 2 if there is a problem.
    """
    if launcher.global_rank() != 0:  # under a launcher every rank runs this command, and one is enough
        return
    with stdout_to_stderr():
        from accel_asr.cli.check.checker import check_data

        findings = check_data(target, overrides or [], decode_audio=not quick, clean_path=clean)
    if as_json:
        print(json.dumps(findings.to_json()))
    else:
        for line in findings.format_lines():
            show(line)
    if findings.faults:
        raise typer.Exit(UserError.exit_code)
