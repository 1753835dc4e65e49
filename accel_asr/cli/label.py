"""`accel-asr label`: transcribes audio that has no text into utterances to train on."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from accel_asr.cli.arguments import AsJson, Base, Model, OutputManifest, Overrides, Verbose
from accel_asr.cli.decoding import decoding_process, show_result
from accel_asr.utils.text import format_audio_length, format_count

if TYPE_CHECKING:
    from accel_asr.inference.labelling.labeller import LabelResult


def label(
    model: Model,
    audio: Annotated[list[Path], typer.Argument(help="Audio files, folders of them, or manifests that need no text.")],
    output: OutputManifest,
    min_confidence: Annotated[
        float | None,
        typer.Option(metavar="X", help="Drop utterances with a lower confidence, from 0 to 1. The default is 0.5."),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Transcribe audio that has no text into utterances to train on. After a stop, the same command continues."""
    with _interrupted_by_sigterm(), decoding_process(overrides or []) as ranks:
        from accel_asr.inference.labelling.labeller import LabelRequest, label_recordings

        result = label_recordings(LabelRequest(model, audio, output, min_confidence, overrides or [], base), ranks)
    if ranks.is_main:
        show_result(result, _format_lines(result), as_json)


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Makes a scheduler's SIGTERM act like Ctrl-C, so that the command ends with the code for "run it again"."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _format_lines(result: "LabelResult") -> Iterator[str]:
    yield from result.unusable
    length = format_audio_length(result.seconds)
    yield f"Wrote {format_count(result.utterances, 'model-labelled utterance')} ({length}) to {result.manifest}."
    yield "Dropped:"
    for reason, seconds in result.dropped_seconds.items():
        description = reason.replace("_", " ")
        if reason == "low_confidence":
            description += f", under {result.min_confidence:g}"
        yield f"  {format_audio_length(seconds):>9}  {description}"
    if result.unusable:
        yield f"Left out, since they cannot be read: {format_count(len(result.unusable), 'file')}."
