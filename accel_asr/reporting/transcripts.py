"""Formats the output of `accel-asr transcribe` as plain text, JSON Lines, SubRip (.srt) or WebVTT (.vtt)."""

import html
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path

from accel_asr.errors import UserError
from accel_asr.models.transcript import Transcript
from accel_asr.reporting.subtitle_lines import Cue, make_cues
from accel_asr.utils.text import printable

_CONFIDENCE_DIGITS = 4
# Finds a tag such as "<unk>", the "-->" between a subtitle's times, or an HTML entity such as "&amp;" or "&#39;".
_LOOKS_LIKE_MARKUP = re.compile(r"[<>]|&#?\w+;")


class Format(StrEnum):
    """The values of `transcribe --format`."""

    TEXT = "text"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"

    @property
    def is_subtitles(self) -> bool:
        return self in (Format.SRT, Format.VTT)


def output_paths(recordings: Sequence[str], output_format: Format, folder: Path | None) -> list[Path]:
    """Returns the output file of each recording. Without a folder there are none, and standard output is used."""
    if folder is None:
        if output_format.is_subtitles and len(recordings) > 1:
            raise UserError(f"Each recording needs its own .{output_format} file. Give a folder for them with -o.")
        return []
    suffix = "txt" if output_format == Format.TEXT else output_format
    paths = [folder / f"{Path(recording).stem}.{suffix}" for recording in recordings]
    # Recordings such as a/call.wav and b/call.mp3 would overwrite each other's transcript.
    for path, count in Counter(paths).most_common(1):
        if count > 1:
            raise UserError(f"{path} would be two recordings' file. Transcribe them into different folders.")
    return paths


def format_transcript(recording: str, transcript: Transcript, output_format: Format, with_words: bool) -> str:
    """Returns one recording's transcript in the format. Subtitles use its word times even without `with_words`."""
    if output_format.is_subtitles:
        return format_subtitles(make_cues(transcript), output_format)
    if output_format == Format.JSON:
        segments = [{"start": start, "end": end, "text": text} for start, end, text in transcript.segments]
        fields: dict[str, object] = {"path": recording, "text": transcript.text, "segments": segments}
        if with_words:
            fields["confidence"] = _round_confidence(transcript.confidence)
            fields["words"] = [
                word._asdict() | {"confidence": _round_confidence(word.confidence)} for word in transcript.words
            ]
        return json.dumps(fields)
    lines = [transcript.text]
    for word in transcript.words if with_words else ():
        confidence = "-" if word.confidence is None else f"{word.confidence:.2f}"
        lines.append(f"{word.start:8.2f} {word.end:8.2f}  {confidence:>4}  {word.word}")
    return "\n".join(lines)


def _round_confidence(confidence: float | None) -> float | None:
    return None if confidence is None else round(float(confidence), _CONFIDENCE_DIGITS)


def format_subtitles(cues: Iterable[Cue], output_format: Format) -> str:
    """Returns the text of a WebVTT or SubRip file. Each cue becomes one subtitle: a number, its times and its lines."""
    is_webvtt = output_format == Format.VTT
    blocks = ["WEBVTT\n"] if is_webvtt else []
    decimal_mark = "." if is_webvtt else ","
    for number, (start, end, text) in enumerate(cues, 1):
        lines = (" ".join(line.split()) for line in printable(text).split("\n"))
        text = "\n".join(filter(None, lines))  # a blank line would end the subtitle
        # SubRip has no escapes of its own, so its text is escaped only where a player could misread it.
        if is_webvtt or _LOOKS_LIKE_MARKUP.search(text):
            text = html.escape(text, quote=False)
        blocks.append(f"{number}\n{_format_time(start, decimal_mark)} --> {_format_time(end, decimal_mark)}\n{text}\n")
    return "\n".join(blocks)


def _format_time(time_seconds: float, decimal_mark: str) -> str:
    """Returns a time such as "01:02:03.450"."""
    seconds, milliseconds = divmod(round(time_seconds * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
