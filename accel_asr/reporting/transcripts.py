"""What `transcribe` gives: text, JSON Lines, SubRip or WebVTT."""

import html
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path

from accel_asr.errors import UserError
from accel_asr.utils.text import printable

Segment = tuple[float, float, str]


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"


def output_paths(files: Sequence[str], kind: Format, folder: Path | None) -> list[Path]:
    """A file for each recording, or none for standard output."""
    if folder is None:
        if kind in (Format.SRT, Format.VTT) and len(files) > 1:
            raise UserError(f"Each recording needs its own .{kind} file. Give a folder for them with -o.")
        return []
    paths = [folder / f"{Path(file).stem}.{'txt' if kind == Format.TEXT else kind}" for file in files]
    for path, count in Counter(paths).most_common(1):
        if count > 1:
            raise UserError(f"{path} would be two recordings' file. Transcribe them into different folders.")
    return paths


def transcript(file: str, text: str, segments: Sequence[Segment], kind: Format) -> str:
    if kind == Format.JSON:
        timed = [dict(zip(("start", "end", "text"), one, strict=True)) for one in segments]
        return json.dumps({"path": file, "text": text, "segments": timed})
    return text if kind == Format.TEXT else _subtitles(segments, kind)


def _clock(seconds: float, mark: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"


def _subtitles(segments: Iterable[Segment], kind: Format) -> str:
    blocks, mark = ["WEBVTT\n"] * (kind == "vtt"), "." if kind == "vtt" else ","
    for number, (start, end, text) in enumerate(segments, 1):
        text = " ".join(printable(text).split())
        # SubRip has no escapes of its own, so only what would pass for markup or for times gets one.
        text = html.escape(text, quote=False) if kind == "vtt" or re.search(r"[<>]|&#?\w+;", text) else text
        blocks.append(f"{number}\n{_clock(start, mark)} --> {_clock(end, mark)}\n{text}\n")
    return "\n".join(blocks)
