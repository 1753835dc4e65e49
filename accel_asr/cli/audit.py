"""`accel-asr audit`: ranks the rows of a manifest by how likely their transcripts are wrong."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from accel_asr.cli.arguments import AsJson, Base, Data, Model, Overrides, Verbose
from accel_asr.cli.decoding import decoding_process, show_result
from accel_asr.utils.text import format_count

if TYPE_CHECKING:
    from accel_asr.inference.auditing.auditor import AuditResult

_MAX_USUAL_SHARE = 0.3  # of suspect rows


def audit(
    model: Model,
    data: Data,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Write the results to this folder.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Find wrong transcripts, and write a manifest without them."""
    with decoding_process(overrides or []) as ranks:
        from accel_asr.inference.auditing.auditor import audit_transcripts

        result = audit_transcripts(model, data, output, overrides or [], base, ranks)
    if ranks.is_main:
        show_result(result, _format_lines(result), as_json)


def _format_lines(result: "AuditResult") -> Iterator[str]:
    yield f"Suspect: {result.suspects:,} of {format_count(result.rows, 'row')}."
    for reason, count in result.reasons.items():
        yield f"  {count:,} with {reason}"
    if result.suspects > _MAX_USUAL_SHARE * result.rows:
        yield "With so many, the model may not suit this audio or its language. Listen before you drop them."
    if result.suspects:
        yield f"Listen to them in {result.page}."
    yield f"{result.ranked} has every row, the most suspect first."
    clean_rows = format_count(result.rows - result.suspects, "other row" if result.suspects else "row")
    yield f"{result.clean} has the {clean_rows}, ready to train on."
