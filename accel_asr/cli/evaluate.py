"""`accel-asr evaluate`: decodes a manifest with a model, and prints the error rates."""

import json
from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import AsJson, Base, Manifest, Model, Overrides, Verbose
from accel_asr.cli.decoding import decoding_process
from accel_asr.utils.terminal import show


def evaluate(
    model: Model,
    manifest: Manifest,
    overrides: Overrides = None,
    hyp: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each utterance's key, reference and hypothesis to this file."),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="Score each long recording as a whole, and not segment by segment.")
    ] = False,
    as_json: AsJson = False,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Score a model on a manifest."""
    from accel_asr.run_dir.hypotheses import claim_hypotheses_file

    # A file of the user's is refused now, so that no decoding is wasted.
    hypotheses_file = claim_hypotheses_file(hyp) if hyp else None
    with decoding_process(overrides or []) as ranks:
        from accel_asr.inference.recognizer import Recognizer

        recognizer = Recognizer.load(model, overrides or [], base, ranks, "evaluate")
        result = recognizer.evaluate(manifest, hypotheses_file, whole)
    if not ranks.is_main:
        return
    if as_json:
        print(json.dumps(result))
    else:
        from accel_asr.reporting.evaluation import format_evaluation

        show("\n".join(format_evaluation(result)))
