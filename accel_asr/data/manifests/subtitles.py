"""SubRip and WebVTT files, with each cue's line."""

import html
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from accel_asr import scoring
from accel_asr.data.manifests.fields import MAX_TRANSCRIPT_CHARACTERS
from accel_asr.data.manifests.reading import ManifestOptions, Reading
from accel_asr.data.utterance import DataError, Fault, ReadFlag
from accel_asr.utils.clock import CLOCK, clock_seconds

MAX_FILE_BYTES = 50_000_000
UNTIMED = "with a subtitle block that has no times"

_TIMING = re.compile(rf"({CLOCK})\s*-->\s*({CLOCK})(\s.*)?")
# The first kind gives a cue's times wherever it stands. The second may be a cue's text, such as "10:30 -> 11:00".
_SURELY_TIMES = re.compile(
    r"-?\d+:\d+[:.,]\d[\d:.,]*\s*-->\s*-?\d+:\d|-?\d+:\d+\s*-->\s*\d+:\d+[:.,]\d"
    r"|-?\d+:[\d:]+[.,]\d{3}[^\w:.,]+\d+:[\d:]+[.,]\d{3}"
)
_MAYBE_TIMES = re.compile(r"-?\d+:\d[\d:.,]*\s*[-–—=]*>\s*(-?\d+:\d|$)|\S*\s*-->\s*-?\d+:\d")
_SETTINGS = re.compile(r"(\s+[A-Za-z]\w*:\s?\S+)*\s*")  # such as X1:40 or align:start
_ASIDE = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)")
_WORD_TIME = re.compile(rf"<{CLOCK}>")
_TAG_NAMES = "[ibusvc]|font|lang|ruby|rt|span|em|strong"
_MARKUP = re.compile(
    rf"<rt\b[^<>]*>[^<>]*|</?(?:{_TAG_NAMES})(?:[ .][^<>]*)?>|{_WORD_TIME.pattern}"
    r"|\{\\[^{}]*\}|\{/?[ibu]\}|[\u200b\u200e\u200f\u202a-\u202e]",
    re.IGNORECASE,
)
# Tags with other spacing, HTML from converters, and MicroDVD's codes, such as {Y:i}.
_RARE_MARKUP = re.compile(
    rf"<rp>[^<>]*|</?(?:{_TAG_NAMES}|rb|rp|p|div|big|small|sub|sup|strike|center|color|h\d)(?:[\s.=/][^<>]*)?>"
    r"|< ?/ ?(?:[aibu]|font) ?>|< [ibu] >|< font [^<>]*>|<a\s+href[^<>]*>|<!--[^<>]*-->"
    r"|\{[ycfsphoa]:[^{}]*\}|\{an?\d{1,2}\}|\{/?s\}|\{/[yc]\}",
    re.IGNORECASE,
)
_BREAK = re.compile(r"\\[Nnh]|<br\s*/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w+;")
_SHAPE = "A cue's times look like 00:01:02,500 --> 00:01:04,000."


@dataclass
class Subtitle:
    line: int
    start: float
    end: float
    lines: list[str] = field(default_factory=list)
    marks: int = 0

    @property
    def text(self) -> str:
        return scoring.join(self.lines)


class Subtitles(NamedTuple):
    cues: list[Subtitle]
    untimed: list[Fault]  # one for each block of text that has no times


class _Line(NamedTuple):
    number: int
    text: str
    follows_blank: bool

    @property
    def as_count(self) -> int | None:
        digits = self.text.removesuffix(".") if self.follows_blank else self.text
        return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 10 else None


@dataclass
class _Block:
    """A cue without its number or name, or some text that has no times."""

    times: _Line | None
    lines: list[_Line]


def read_subtitles(path: Path, options: ManifestOptions | None = None) -> Subtitles:
    """Raises `DataError`. Reversed and overlapping cues are given as they are."""
    lines = _read_lines(path, options or ManifestOptions())
    is_vtt = path.suffix.lower() == ".vtt" or (bool(lines) and lines[0].text.startswith("WEBVTT"))
    cues, untimed = list[Subtitle](), list[Fault]()
    for block in _blocks(list(_without_asides(lines)) if is_vtt else lines, is_vtt):
        if block.times is not None:
            cues.append(_cue(path, block.times, block.lines))
        elif cues or not _is_title(block, lines[0]):
            message = f"this block has no times, so its text belongs to no cue. {_SHAPE}"
            untimed.append(Fault(path, block.lines[0].number, message, UNTIMED))
    if not cues and lines and not _ASIDE.match(lines[0].text):
        raise DataError(Fault(path, lines[0].number, f"this holds no cue. {_SHAPE}"))
    if any(_WORD_TIME.search(line.text) for line in lines):
        _unroll(cues)
    return Subtitles([cue for cue in cues if cue.lines], untimed)


def _is_title(block: _Block, first_line: _Line) -> bool:
    """For text above the first cue. WebVTT has its title in its first line."""
    is_numbered = len(block.lines) > 1 and block.lines[0].as_count is not None
    has_arrow = any("-->" in line.text for line in block.lines)
    return not (is_numbered or has_arrow or first_line.text.startswith("WEBVTT"))


def _read_lines(path: Path, options: ManifestOptions) -> list[_Line]:
    if path.exists() and path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(Fault(path, 0, f"this is over {MAX_FILE_BYTES:,} bytes, so it cannot be subtitles."))
    reading = Reading(options)
    lines = [line for line in reading.lines(path) if line[1].strip() != "\x1a"]  # DOS ends a file with it
    if reading.faults:
        raise DataError(reading.faults[0])
    gaps = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(lines)]
    step = min(gaps, default=1)  # line ends that were converted twice put an empty line after each line
    follow_blanks = [True, *(gap > step for gap in gaps)]
    return [_Line(number, text.strip(), blank) for (number, text), blank in zip(lines, follow_blanks, strict=False)]


def _without_asides(lines: list[_Line]) -> Iterator[_Line]:
    """Without WebVTT's header, notes and styles."""
    is_aside = False
    for line in lines:
        if line.follows_blank:
            is_aside = bool(_ASIDE.match(line.text))
        elif "-->" in line.text:
            is_aside = False
        if not is_aside:
            yield line


def _blocks(lines: list[_Line], is_vtt: bool) -> list[_Block]:
    """Files come with and without numbers and empty lines, so a block ends at whichever of those it has."""
    are_times = _lines_of_times(lines, is_vtt)
    labelled_counts = {line.as_count for line, is_times in zip(lines, are_times[1:], strict=False) if is_times}
    blocks, count = list[_Block](), None
    for index, line in enumerate(lines):
        following = lines[index + 1] if index + 1 < len(lines) else None
        awaits_text = bool(blocks) and not blocks[-1].lines
        # The next number, where no cue has it, starts a block also where no empty line does.
        is_lost_count = count is not None and line.as_count == count + 1 and count + 1 not in labelled_counts
        heads_text = line.as_count is not None and following is not None and not following.follows_blank
        if line.follows_blank:
            starts_block = is_lost_count or heads_text or not awaits_text
        else:
            starts_block = is_lost_count and heads_text and not awaits_text
        if are_times[index]:
            blocks.append(_Block(line, []))
        elif following and are_times[index + 1] and _is_label(line, following, count, awaits_text, is_vtt):
            count = count if line.as_count is None else line.as_count
        elif starts_block:
            blocks.append(_Block(None, [line]))
        elif blocks:
            blocks[-1].lines.append(line)
    return blocks


def _lines_of_times(lines: list[_Line], is_vtt: bool) -> list[bool]:
    """For each line, whether it is meant to give a cue's times. It may still be miswritten."""
    are_times: list[bool] = []
    for index, line in enumerate(lines):
        above = lines[index - 1]
        if line.follows_blank or index == 0:
            is_in_place = True
        else:
            is_number = above.as_count is not None and (above.follows_blank or index < 2 or not are_times[-2])
            is_in_place = is_number or (is_vtt and above.follows_blank and not are_times[-1])
        are_times.append(bool(_SURELY_TIMES.match(line.text) or (is_in_place and _MAYBE_TIMES.match(line.text))))
    return are_times


def _is_label(line: _Line, times: _Line, count: int | None, awaits_text: bool, is_vtt: bool) -> bool:
    """Whether the line above a cue's times is its number or name, and not the text of the cue before."""
    if line.as_count is None:
        return is_vtt and line.follows_blank and not times.follows_blank
    if line.follows_blank:
        return True
    if times.follows_blank:
        return False
    if count is None:
        return line.as_count == 1 and not awaits_text
    return line.as_count == count + 1 or not awaits_text


def _cue(path: Path, times: _Line, lines: list[_Line]) -> Subtitle:
    if not (timing := _TIMING.fullmatch(times.text)):
        raise DataError(Fault(path, times.number, f"these times cannot be read. {_SHAPE}"))
    start, end = (round(clock_seconds(clock) or 0.0, 6) for clock in timing.groups()[:2])
    cue = Subtitle(times.number, start, end)
    if timing[3] and not _SETTINGS.fullmatch(timing[3]):
        lines = [times._replace(text=timing[3]), *lines]  # the text has slipped up beside the times
        cue.marks = ReadFlag.REVISED.value
    for line in lines:
        text, rare_tags = _RARE_MARKUP.subn("", _MARKUP.sub("", _BREAK.sub(" ", line.text)))
        if rare_tags or _TIMING.fullmatch(text):
            cue.marks = ReadFlag.REVISED.value
        text = _ENTITY.sub(lambda found: html.unescape(found[0]), text)
        if words := text.replace("\u200e", "").replace("\u200f", "").split():
            cue.lines.append(" ".join(words))
    if sum(map(len, cue.lines)) > MAX_TRANSCRIPT_CHARACTERS:
        raise DataError(Fault(path, cue.line, f"the cue is over {MAX_TRANSCRIPT_CHARACTERS:,} characters long."))
    return cue


def _unroll(cues: list[Subtitle]) -> None:
    """YouTube's captions roll: each cue shows the line of the one before again."""
    shown, end = "", -1.0
    for cue in cues:
        last = cue.lines[-1] if cue.lines else ""
        if cue.start == end and cue.lines[:1] == [shown]:
            del cue.lines[0]
        shown, end = last, cue.end
