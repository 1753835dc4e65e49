"""Breaks a transcript into subtitles that can be read in the time that they are shown.

The limits are those that broadcasters commonly use: two lines of 42 characters, for at most seven seconds.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from accel_asr import scoring
from accel_asr.models.transcript import Transcript, Word

Cue = tuple[float, float, str]  # the start and the end in seconds, and the lines

_MAX_LINE_WIDTH = 42  # a Chinese character counts as two
_MAX_SECONDS = 7.0
_MAX_PAUSE_SECONDS = 1.5  # inside a subtitle
_MIN_SECONDS = 1.0  # a shorter subtitle stays on for this long, unless the next one starts or the speech ends

# What a break after such a mark is worth, in seconds of pause.
_BREAK_BONUSES = {re.compile(r"[.!?…。！？।؟]\W*$"): 1.0, re.compile(r"[,;:，、；：،]\W*$"): 0.4}
_BALANCE_BONUS = 1.0  # times the share of the words that the shorter side gets


def make_cues(transcript: Transcript) -> list[Cue]:
    """Returns the subtitles. Without word times, each segment is one, however long."""
    if not transcript.words:
        return list(transcript.segments)
    cues: list[Cue] = []
    for (start, end, text), words in zip(transcript.segments, _words_by_segment(transcript), strict=True):
        parts = list(_split(words)) if words else []
        if not parts:
            cues.append((start, end, text))
            continue
        # The segment keeps its own start and end, since Whisper's timestamps are more exact than its word times.
        starts = [start, *(min(max(part[0].start, start), end) for part in parts[1:])]
        ends = [*(max(part[-1].end, part[0].start + _MIN_SECONDS) for part in parts[:-1]), end]
        for part, part_start, part_end, next_start in zip(parts, starts, ends, [*starts[1:], end], strict=True):
            cues.append((part_start, min(max(part_end, part_start), next_start), "\n".join(_wrap(part))))
    return cues


def _words_by_segment(transcript: Transcript) -> Iterator[list[Word]]:
    """Yields the words of each segment, which are the next ones that have as many characters as its text."""
    words = iter(transcript.words)
    missing = 0
    for _, _, text in transcript.segments:
        missing += len("".join(text.split()))
        of_segment = []
        while missing > 0 and (word := next(words, None)):
            of_segment.append(word)
            missing -= len("".join(word.word.split()))
        yield of_segment


def _split(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Splits the words at their best break, again and again, until each part is one subtitle."""
    pauses = [after.start - before.end for before, after in itertools.pairwise(words)]
    is_short = words[-1].end - words[0].start <= _MAX_SECONDS and max(pauses, default=0) <= _MAX_PAUSE_SECONDS
    if len(words) == 1 or (is_short and max(map(cell_len, _wrap(words))) <= _MAX_LINE_WIDTH):
        yield words
        return

    def score(position: int) -> float:
        balance = min(position, len(words) - position) / len(words)
        bonus = sum(bonus for mark, bonus in _BREAK_BONUSES.items() if mark.search(words[position - 1].word))
        return pauses[position - 1] + bonus + _BALANCE_BONUS * balance

    best = max(range(1, len(words)), key=score)
    yield from _split(words[:best])
    yield from _split(words[best:])


def _wrap(words: Sequence[Word]) -> list[str]:
    """Returns the words as one line or, if that is too wide, as two that are as even as can be."""
    texts = [word.word for word in words]
    line = scoring.join(texts)
    if cell_len(line) <= _MAX_LINE_WIDTH or len(texts) == 1 or cell_len(line) > 2 * _MAX_LINE_WIDTH + 1:
        return [line]
    pairs = ([scoring.join(texts[:position]), scoring.join(texts[position:])] for position in range(1, len(texts)))
    return min(pairs, key=lambda lines: max(map(cell_len, lines)))
