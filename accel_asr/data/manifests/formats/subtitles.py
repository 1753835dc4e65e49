"""Parses SubRip (.srt) and WebVTT (.vtt) files into cues, each with its line number.

A well-formed file is a series of blocks with empty lines between them:

    12                                  the label: a number, or in WebVTT an optional name
    00:01:02,500 --> 00:01:04,000       the timing line
    <i>Hello</i> there.                 the text, on one or more lines

Real files lack labels, empty lines or even timing lines, and a cue's text may look like a label or like times. The
parser must never give text to the wrong cue, so most of this file decides where one block ends and the next starts.
"""

import html
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from accel_asr import scoring
from accel_asr.data.manifests.fields import MAX_TRANSCRIPT_CHARACTERS
from accel_asr.data.manifests.reading import ManifestOptions, ReadContext
from accel_asr.data.utterance import DataError, Fault, ReadFlag
from accel_asr.utils.clock import CLOCK, clock_seconds

MAX_FILE_BYTES = 50_000_000
UNTIMED = "with a subtitle block that has no times"  # A value of `Fault.kind`.

_MAX_LABEL_DIGITS = 9
_DOS_END_OF_FILE = "\x1a"
_TIMING_HINT = "A cue's times look like 00:01:02,500 --> 00:01:04,000."

# A timing line that can be read. Its groups are the start, the end, and whatever follows them.
_VALID_TIMING = re.compile(rf"({CLOCK})\s*-->\s*({CLOCK})(\s.*)?")
# A line that starts like this is meant as a timing line wherever it stands, even if it is miswritten. It has an arrow
# between two times of which one has at least three numbers, as in "1:02,5 --> 1:04". Or it has two times with
# milliseconds and any punctuation between them, as in "00:01:02,500 - 00:01:04,000".
_CERTAIN_TIMING = re.compile(
    r"-?\d+:\d+[:.,]\d[\d:.,]*\s*-->\s*-?\d+:\d|-?\d+:\d+\s*-->\s*\d+:\d+[:.,]\d"
    r"|-?\d+:[\d:]+[.,]\d{3}[^\w:.,]+\d+:[\d:]+[.,]\d{3}"
)
# A line that starts like this is a timing line only where one is expected: at a block's start, or below a label.
# Elsewhere it is text, as in "10:30 -> 11:00".
_POSSIBLE_TIMING = re.compile(r"-?\d+:\d[\d:.,]*\s*[-–—=]*>\s*(-?\d+:\d|$)|\S*\s*-->\s*-?\d+:\d")
_CUE_SETTINGS = re.compile(r"(\s+[A-Za-z]\w*:\s?\S+)*\s*")  # They may follow the times: X1:40, or align:start.
_VTT_METADATA = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)")  # The start of a block that is no cue.
_WORD_TIME = re.compile(rf"<{CLOCK}>")  # YouTube's automatic captions time each word.

# Markup to remove: the usual tags, ruby annotations, word times, codes such as {\an8}, and invisible characters.
_TAG_NAMES = "[ibusvc]|font|lang|ruby|rt|span|em|strong"
_MARKUP = re.compile(
    rf"<rt\b[^<>]*>[^<>]*|</?(?:{_TAG_NAMES})(?:[ .][^<>]*)?>|{_WORD_TIME.pattern}"
    r"|\{\\[^{}]*\}|\{/?[ibu]\}|[\u200b\u200e\u200f\u202a-\u202e]",
    re.IGNORECASE,
)
# More markup: tags with odd spacing, HTML from converters, and MicroDVD's codes, such as {Y:i}. Version 0.1.0 kept
# these as text, so a cue that has any is marked with `ReadFlag.REVISED`.
_RARE_MARKUP = re.compile(
    rf"<rp>[^<>]*|</?(?:{_TAG_NAMES}|rb|rp|p|div|big|small|sub|sup|strike|center|color|h\d)(?:[\s.=/][^<>]*)?>"
    r"|< ?/ ?(?:[aibu]|font) ?>|< [ibu] >|< font [^<>]*>|<a\s+href[^<>]*>|<!--[^<>]*-->"
    r"|\{[ycfsphoa]:[^{}]*\}|\{an?\d{1,2}\}|\{/?s\}|\{/[yc]\}",
    re.IGNORECASE,
)
_LINE_BREAK = re.compile(r"\\[Nnh]|<br\s*/?>", re.IGNORECASE)
_HTML_ENTITY = re.compile(r"&#?\w+;")


@dataclass
class Subtitle:
    """One cue of a subtitle file."""

    line: int  # The number of its timing line in the file.
    start: float  # in seconds
    end: float
    lines: list[str] = field(default_factory=list)  # Its text, without markup.
    marks: int = 0  # `ReadFlag.REVISED` if version 0.1.0 read this cue differently, and otherwise 0.

    @property
    def text(self) -> str:
        return scoring.join(self.lines)


class Subtitles(NamedTuple):
    """What a subtitle file holds."""

    cues: list[Subtitle]
    untimed: list[Fault]  # One fault for each block of text that has no times.


class _Line(NamedTuple):
    """A line of the file that is not blank."""

    number: int
    text: str
    follows_blank: bool  # Also true for the first line.

    @property
    def cue_number(self) -> int | None:
        """The line's value if it could be a cue's number, such as 12. After a blank line, a full stop may follow it."""
        digits = self.text.removesuffix(".") if self.follows_blank else self.text
        if digits.isascii() and digits.isdigit() and len(digits) <= _MAX_LABEL_DIGITS:
            return int(digits)
        return None


@dataclass
class _Block:
    """A cue without its label, or some text that has no timing line."""

    timing: _Line | None
    lines: list[_Line]


def read_subtitles(path: Path, options: ManifestOptions | None = None) -> Subtitles:
    """Returns the cues that have text. Raises `DataError` if the file cannot be read as subtitles.

    The times are not checked: cues that overlap, or that end before they start, are returned as they are.
    """
    lines = _read_lines(path, options or ManifestOptions())
    if not lines:
        return Subtitles([], [])
    has_vtt_header = lines[0].text.startswith("WEBVTT")
    is_vtt = has_vtt_header or path.suffix.lower() == ".vtt"
    cue_lines = list(_drop_vtt_metadata(lines)) if is_vtt else lines

    cues: list[Subtitle] = []
    untimed: list[Fault] = []
    for block in _split_into_blocks(cue_lines, is_vtt):
        if block.timing is not None:
            cues.append(_parse_cue(path, block.timing, block.lines))
            continue
        # Text above the first cue may be the file's title, but WebVTT has its title in the header.
        is_title = not cues and not has_vtt_header and not _looks_like_a_cue(block)
        if not is_title:
            message = f"this block has no times, so its text belongs to no cue. {_TIMING_HINT}"
            untimed.append(Fault(path, block.lines[0].number, message, UNTIMED))
    # A WebVTT file that has only a header or notes is valid, though empty.
    if not cues and not _VTT_METADATA.match(lines[0].text):
        raise DataError(Fault(path, lines[0].number, f"this holds no cue. {_TIMING_HINT}"))
    if any(_WORD_TIME.search(line.text) for line in lines):  # Word times mark YouTube's automatic captions.
        _drop_repeated_lines(cues)
    return Subtitles([cue for cue in cues if cue.lines], untimed)


def _looks_like_a_cue(block: _Block) -> bool:
    """Returns whether a block without a timing line has a cue's number or a cue's arrow."""
    is_numbered = len(block.lines) > 1 and block.lines[0].cue_number is not None
    return is_numbered or any("-->" in line.text for line in block.lines)


def _read_lines(path: Path, options: ManifestOptions) -> list[_Line]:
    """Returns the file's lines that are not blank, stripped."""
    if path.exists() and path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(Fault(path, 0, f"this is over {MAX_FILE_BYTES:,} bytes, so it cannot be subtitles."))
    context = ReadContext(options)
    numbers = []
    texts = []
    for number, text in context.read_lines(path):
        text = text.strip()
        if text != _DOS_END_OF_FILE:
            numbers.append(number)
            texts.append(text)
    if context.faults:
        raise DataError(context.faults[0])

    # Line ends that were converted twice put an empty line after every line. So the smallest step between line numbers
    # counts as no blank line. With the numbers 1, 3, 5, 9, that step is 2, and only line 9 follows a real blank line.
    distances = [later - earlier for earlier, later in itertools.pairwise(numbers)]
    min_distance = min(distances, default=1)
    follows_blank = [True] + [distance > min_distance for distance in distances]
    return list(map(_Line, numbers, texts, follows_blank))


def _drop_vtt_metadata(lines: list[_Line]) -> Iterator[_Line]:
    """Yields the lines that are not part of WebVTT's header, notes, styles and regions."""
    is_metadata = False
    for line in lines:
        if line.follows_blank:
            is_metadata = _VTT_METADATA.match(line.text) is not None
        elif "-->" in line.text:  # A cue starts, though the empty line before it is missing.
            is_metadata = False
        if not is_metadata:
            yield line


def _split_into_blocks(lines: list[_Line], is_vtt: bool) -> list[_Block]:
    """Groups the lines into blocks, and drops the cues' labels.

    A timing line always starts a block. An empty line or the next cue's number may start one that has lost its times.
    """
    is_timing = _mark_timing_lines(lines, is_vtt)
    # The numbers that stand right above a timing line, and so belong to a cue that has its times.
    numbers_of_timed_cues = {lines[index - 1].cue_number for index in range(1, len(lines)) if is_timing[index]}
    blocks: list[_Block] = []
    last_cue_number: int | None = None  # The number of the latest cue that had one.
    for index, line in enumerate(lines):
        if is_timing[index]:
            blocks.append(_Block(line, []))
            continue
        next_line = lines[index + 1] if index + 1 < len(lines) else None
        awaits_text = bool(blocks) and not blocks[-1].lines  # The latest cue has its times, but no text yet.
        cue_number = line.cue_number

        is_above_timing = next_line is not None and is_timing[index + 1]
        if is_above_timing and _is_label(line, lines[index + 1], last_cue_number, awaits_text, is_vtt):
            if cue_number is not None:
                last_cue_number = cue_number
            continue

        # The line is text, unless it starts a block that has lost its timing line. There are two signs of such a block:
        # a number that continues the numbering and labels no timed cue, and a number with text right below it.
        is_next_number = last_cue_number is not None and cue_number == last_cue_number + 1
        is_unclaimed_number = is_next_number and cue_number not in numbers_of_timed_cues
        is_number_above_text = cue_number is not None and next_line is not None and not next_line.follows_blank
        if line.follows_blank:
            # Some files have an empty line between a cue's times and its text. That one starts no block.
            starts_untimed_block = not awaits_text or is_unclaimed_number or is_number_above_text
        else:
            starts_untimed_block = not awaits_text and is_unclaimed_number and is_number_above_text
        if starts_untimed_block:
            blocks.append(_Block(None, [line]))
        elif blocks:
            blocks[-1].lines.append(line)
    return blocks


def _mark_timing_lines(lines: list[_Line], is_vtt: bool) -> list[bool]:
    """Returns, for each line, whether it is meant as a timing line. It may still be miswritten."""
    is_timing: list[bool] = []
    for index, line in enumerate(lines):
        # A timing line is expected at the start of a block, and below a label.
        if line.follows_blank or index == 0:
            is_expected = True
        else:
            above = lines[index - 1]
            # A number right below another timing line is that cue's text, and so no label.
            above_is_cue_text = not above.follows_blank and index >= 2 and is_timing[index - 2]
            above_is_number = above.cue_number is not None and not above_is_cue_text
            above_is_vtt_name = is_vtt and above.follows_blank and not is_timing[index - 1]
            is_expected = above_is_number or above_is_vtt_name
        if _CERTAIN_TIMING.match(line.text):
            is_timing.append(True)
        else:
            is_timing.append(is_expected and _POSSIBLE_TIMING.match(line.text) is not None)
    return is_timing


def _is_label(line: _Line, timing: _Line, last_cue_number: int | None, awaits_text: bool, is_vtt: bool) -> bool:
    """Returns whether the line above a timing line is that cue's number or name, and not the previous cue's text.

    `last_cue_number` is that of the latest numbered cue. `awaits_text` says that the previous cue has no text so far.
    """
    cue_number = line.cue_number
    if cue_number is None:
        return is_vtt and line.follows_blank and not timing.follows_blank
    # An empty line above or below the number shows which cue it goes with.
    if line.follows_blank:
        return True
    if timing.follows_blank:
        return False
    # Without empty lines, only the numbering and the previous cue's lack of text can tell.
    if last_cue_number is None:
        return cue_number == 1 and not awaits_text
    return cue_number == last_cue_number + 1 or not awaits_text


def _parse_cue(path: Path, timing: _Line, text_lines: list[_Line]) -> Subtitle:
    """Reads a block's times, and removes the markup from its text."""
    match = _VALID_TIMING.fullmatch(timing.text)
    if match is None:
        raise DataError(Fault(path, timing.number, f"these times cannot be read. {_TIMING_HINT}"))
    start_clock, end_clock, rest = match.groups()
    start = round(clock_seconds(start_clock) or 0.0, 6)
    end = round(clock_seconds(end_clock) or 0.0, 6)
    cue = Subtitle(timing.number, start, end)
    if rest and not _CUE_SETTINGS.fullmatch(rest):  # The text has slipped up onto the timing line.
        text_lines = [timing._replace(text=rest), *text_lines]
        cue.marks = ReadFlag.REVISED.value

    for line in text_lines:
        text = _LINE_BREAK.sub(" ", line.text)
        text = _MARKUP.sub("", text)
        text, rare_markup_count = _RARE_MARKUP.subn("", text)
        # Version 0.1.0 took text such as "10:30 --> 11:00" for a timing line.
        if rare_markup_count or _VALID_TIMING.fullmatch(text):
            cue.marks = ReadFlag.REVISED.value
        text = _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
        # The entities &lrm; and &rlm; have just become invisible direction marks.
        words = text.replace("\u200e", "").replace("\u200f", "").split()
        if words:
            cue.lines.append(" ".join(words))
    if sum(map(len, cue.lines)) > MAX_TRANSCRIPT_CHARACTERS:
        raise DataError(Fault(path, cue.line, f"the cue is over {MAX_TRANSCRIPT_CHARACTERS:,} characters long."))
    return cue


def _drop_repeated_lines(cues: list[Subtitle]) -> None:
    """Undoes, in place, the scrolling of YouTube's captions, where each cue repeats the previous cue's last line."""
    previous_line = ""
    previous_end: float | None = None
    for cue in cues:
        last_line = cue.lines[-1] if cue.lines else ""
        if cue.start == previous_end and cue.lines[:1] == [previous_line]:
            del cue.lines[0]
        previous_line = last_line
        previous_end = cue.end
