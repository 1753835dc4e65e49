"""Formats the output of `accel-asr transcribe` as plain text, JSON Lines, SubRip (.srt) or WebVTT (.vtt)."""

import html
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path

from accel_asr.errors import UserError
from accel_asr.utils.text import printable

Segment = tuple[float, float, str]  # the start and the end in seconds, and the text spoken between them

# Finds a tag such as "<unk>", the "-->" between a subtitle's times, or an HTML entity such as "&amp;" or "&#39;".
_LOOKS_LIKE_MARKUP = re.compile(r"[<>]|&#?\w+;")


class Format(StrEnum):
    """The values of `transcribe --format`."""

    TEXT = "text"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"


def output_paths(recordings: Sequence[str], output_format: Format, folder: Path | None) -> list[Path]:
    """Returns the output file of each recording. Without a folder there are none, and standard output is used."""
    if folder is None:
        if output_format in (Format.SRT, Format.VTT) and len(recordings) > 1:
            raise UserError(f"Each recording needs its own .{output_format} file. Give a folder for them with -o.")
        return []
    suffix = "txt" if output_format == Format.TEXT else output_format
    paths = [folder / f"{Path(recording).stem}.{suffix}" for recording in recordings]
    # Recordings such as a/call.wav and b/call.mp3 would overwrite each other's transcript.
    for path, count in Counter(paths).most_common(1):
        if count > 1:
            raise UserError(f"{path} would be two recordings' file. Transcribe them into different folders.")
    return paths


def format_transcript(recording: str, text: str, segments: Sequence[Segment], output_format: Format) -> str:
    """Returns one recording's transcript in the format. `text` is all of it, and `segments` are its timed parts."""
    if output_format == Format.TEXT:
        return text
    if output_format == Format.JSON:
        timed = [{"start": start, "end": end, "text": segment_text} for start, end, segment_text in segments]
        return json.dumps({"path": recording, "text": text, "segments": timed})
    return _format_subtitles(segments, is_webvtt=output_format == Format.VTT)


def _format_subtitles(segments: Iterable[Segment], is_webvtt: bool) -> str:
    """Returns the text of a WebVTT or SubRip file. Each segment becomes one subtitle: a number, its times and text."""
    blocks = ["WEBVTT\n"] if is_webvtt else []
    decimal_mark = "." if is_webvtt else ","
    for number, (start, end, text) in enumerate(segments, 1):
        text = " ".join(printable(text).split())  # one line, since a blank line would end the subtitle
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
