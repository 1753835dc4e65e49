"""`accel-asr transcribe`: decodes audio files, and prints or writes their text or subtitles."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import AsJson, Base, Model, Overrides, Verbose
from accel_asr.cli.decoding import decoding_process
from accel_asr.errors import UserError
from accel_asr.reporting import transcripts
from accel_asr.reporting.transcripts import Format
from accel_asr.utils.terminal import show


def transcribe(
    model: Model,
    audio: Annotated[list[str], typer.Argument(help="The audio files to transcribe.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
    words: Annotated[bool, typer.Option("--words", help="Give each word's times and confidence too.")] = False,
    requested_format: Annotated[
        Format | None,
        typer.Option(
            "--format", case_sensitive=False, help="Write this format. Every format but text has the segments' times."
        ),
    ] = None,
    channel: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Use only this channel, counted from 0. By default all are mixed."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Write one file for each recording into this folder."),
    ] = None,
    base: Base = None,
    verbose: Verbose = False,
) -> None:
    """Print the text of each audio file, one line per file, or its subtitles."""
    from accel_asr.run_dir.outputs import claim_file

    output_format = _choose_format(requested_format, as_json)
    # Only --format asks a pretrained Whisper to decode timestamp tokens. With --json alone it decodes as it does for
    # plain text, and the segments in the JSON are then the pieces into which the recording was cut.
    needs_timestamps = requested_format not in (None, Format.TEXT)
    # `claim_file` refuses to overwrite a file of the user's. It is called now so that no decoding is wasted.
    # Without -o both lists are empty, and the transcripts are printed.
    paths = transcripts.output_paths(audio, output_format, output)
    output_files = [claim_file(path, hint="Give another folder with -o.") for path in paths]

    with decoding_process(overrides or []) as ranks:
        from accel_asr.inference.recognizer import Recognizer

        recognizer = Recognizer.load(model, overrides or [], base, ranks, "transcribe", needs_timestamps, words)
        found = recognizer.transcribe(audio, channel, with_words=words or output_format.is_subtitles)
        if words:
            recognizer.require_words(found)
    if not ranks.is_main:
        return

    for index, transcript in enumerate(found):
        text = transcripts.format_transcript(audio[index], transcript, output_format, words)
        if output_files:
            output_files[index].write(f"{text}\n".encode())
            show(str(paths[index]))
        else:
            show(text)


def _choose_format(requested_format: Format | None, as_json: bool) -> Format:
    """Returns the format that `--format` and `--json` ask for together."""
    if requested_format is None:
        return Format.JSON if as_json else Format.TEXT
    if as_json and requested_format != Format.JSON:
        raise UserError(f"--json and --format {requested_format} ask for different things. Give one.")
    return requested_format
