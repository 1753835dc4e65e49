"""`accel-asr align`: cuts long recordings that have an untimed transcript into utterances."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from accel_asr.cli.arguments import AsJson, Base, Data, Model, OutputManifest, Overrides, Verbose
from accel_asr.cli.decoding import decoding_process, show_result
from accel_asr.utils.clock import format_clock
from accel_asr.utils.text import format_audio_length, format_count

if TYPE_CHECKING:
    from accel_asr.inference.aligning.aligner import AlignResult

_MAX_QUOTED_CHARACTERS = 90


def align(
    model: Model,
    data: Data,
    output: OutputManifest,
    overrides: Overrides = None,
    as_json: AsJson = False,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Cut long recordings into utterances, by their untimed transcripts."""
    with decoding_process(overrides or []) as ranks:
        from accel_asr.inference.aligning.aligner import align_recordings

        result = align_recordings(model, data, output, overrides or [], base, ranks)
    if ranks.is_main:
        show_result(result, _format_lines(result), as_json)


def _format_lines(result: "AlignResult") -> Iterator[str]:
    """Yields each stretch that was left out. The summary comes last, so a long list cannot scroll it away."""
    for stretch in result.left_out:
        yield f"{stretch.recording}, {format_clock(stretch.start)} to {format_clock(stretch.end)}, left out:"
        if stretch.text:
            yield f"  text:   {_shorten(stretch.text)}"
        if stretch.heard:
            yield f"  speech: {_shorten(stretch.heard)}"
    yield from result.unusable
    length = format_audio_length(result.seconds)
    yield f"Wrote {format_count(result.utterances, 'utterance')} ({length}) to {result.manifest}."
    yield f"They have {result.kept_words:,} of the {format_count(result.words, 'word')} in the text."
    if result.left_out:
        words = format_count(result.words - result.kept_words, "word")
        speech = format_audio_length(result.left_out_speech_seconds)
        places = format_count(len(result.left_out), "place")
        yield f"Left out in {places}, where the two do not match: {words} of text, and {speech} of speech."
    if result.unusable:
        yield f"Left out, since they cannot be read: {format_count(len(result.unusable), 'row')}."
    if 2 * result.kept_words < result.words:
        yield "Most of the text was not found. Check that it fits this audio, and that the model knows its language."


def _shorten(text: str) -> str:
    if len(text) <= _MAX_QUOTED_CHARACTERS:
        return text
    half = _MAX_QUOTED_CHARACTERS // 2
    return f"{text[:half]} ... {text[-half:]}"
