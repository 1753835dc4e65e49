"""SubRip and WebVTT files, with each cue's line."""

import html
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from accel_asr import scoring
from accel_asr.data.formats.fields import MAX_TRANSCRIPT_CHARACTERS
from accel_asr.data.formats.reading import Options, Reading
from accel_asr.data.manifest import DataError, Fault

MAX_FILE_BYTES = 50_000_000

_TIME = r"(?:(\d{1,4}):)?([0-5]?\d):([0-5]?\d)(?:[.,](\d{1,9}))?"
_TIMING = re.compile(rf"{_TIME}\s*-->\s*{_TIME}(\s.*)?")
_LIKE_A_TIMING = re.compile(r"-?\d+:\d+[\d:.,]*\s*[-–—=]*>|.*-->\s*-?\d+:\d|\d+:\d+:\d+[.,]\d+\W+\d+:\d+:\d")
_ASIDE = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)")
_WORD_TIME = re.compile(rf"<{_TIME}>")
_MARKUP = re.compile(
    rf"<rt\b[^<>]*>[^<>]*|</?(?:[ibusvc]|font|lang|ruby|rt|span|em|strong)(?:[ .][^<>]*)?>|{_WORD_TIME.pattern}"
    r"|\{\\[^{}]*\}|\{/?[ibu]\}|[\u200b\u200e\u200f\u202a-\u202e]",
    re.IGNORECASE,
)
_BREAK = re.compile(r"\\[Nnh]|<br\s*/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w+;")
_SHAPE = "A cue's times look like 00:01:02,500 --> 00:01:04,000."

Line = tuple[int, str]


@dataclass
class Subtitle:
    line: int
    start: float
    end: float
    lines: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return scoring.join(self.lines)


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return round(int(hours or 0) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction or 0}"), 6)


def _plain(text: str) -> str:
    text = _ENTITY.sub(lambda found: html.unescape(found[0]), _MARKUP.sub("", _BREAK.sub(" ", text)))
    return " ".join(text.replace("\u200e", "").replace("\u200f", "").split())


def read_subtitles(path: Path) -> list[Subtitle]:
    """Raises `DataError`. Reversed and overlapping cues are given as they are."""
    if path.exists() and path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(Fault(path, 0, f"this is over {MAX_FILE_BYTES:,} bytes, so it cannot be subtitles."))
    reading = Reading(Options())
    lines = [(number, text.strip()) for number, text in reading.lines(path)]
    for fault in reading.faults:
        raise DataError(fault)
    is_vtt = path.suffix.lower() == ".vtt" or (bool(lines) and lines[0][1].startswith("WEBVTT"))
    cues: list[Subtitle] = []
    for number, text in _without_labels(lines, is_vtt):
        if timing := _TIMING.fullmatch(text):
            cues.append(Subtitle(number, _seconds(*timing.groups()[:4]), _seconds(*timing.groups()[4:8])))
        elif _LIKE_A_TIMING.match(text):
            raise DataError(Fault(path, number, f"these times cannot be read. {_SHAPE}"))
        elif cues and (plain := _plain(text)):  # what stands above the first cue is a title
            cues[-1].lines.append(plain)
    if not cues and any(not _ASIDE.match(text) for _, text in lines[:1]):
        raise DataError(Fault(path, lines[0][0], f"this holds no cue. {_SHAPE}"))
    for cue in (one for one in cues if sum(map(len, one.lines)) > MAX_TRANSCRIPT_CHARACTERS):
        raise DataError(Fault(path, cue.line, f"the cue is over {MAX_TRANSCRIPT_CHARACTERS:,} characters long."))
    if any(_WORD_TIME.search(text) for _, text in lines):
        _unroll(cues)
    return [cue for cue in cues if cue.lines]


def _without_labels(lines: list[Line], is_vtt: bool) -> Iterator[Line]:
    """Without the cues' numbers or names, and without WebVTT's notes and styles."""
    # A file whose line ends were converted twice has an empty line after each of its own.
    step = min((later[0] - earlier[0] for earlier, later in itertools.pairwise(lines)), default=1)
    count, is_aside = 0, False
    for index, (number, text) in enumerate(lines):
        starts_block = index == 0 or number - lines[index - 1][0] > step
        following = lines[index + 1] if index + 1 < len(lines) else (0, "")
        is_next, is_close = "-->" in following[1], following[0] - number == step
        is_aside = (is_vtt and bool(_ASIDE.match(text))) if starts_block else is_aside and "-->" not in text
        is_number = text.isascii() and text.isdigit() and len(text) < 10
        follows_times = index > 0 and "-->" in lines[index - 1][1] and not starts_block
        if is_next and "-->" not in text:
            is_label = starts_block and (is_number or (is_vtt and is_close))
            if is_label or (is_number and is_close and int(text) == count + 1 and (count or not follows_times)):
                count = int(text) if is_number else count
                continue
        if not is_aside:
            yield number, text


def _unroll(cues: list[Subtitle]) -> None:
    """YouTube's captions roll: each cue shows the line of the one before again."""
    shown, end = "", -1.0
    for cue in cues:
        last = cue.lines[-1] if cue.lines else ""
        if cue.start == end and cue.lines[:1] == [shown]:
            del cue.lines[0]
        shown, end = last, cue.end
