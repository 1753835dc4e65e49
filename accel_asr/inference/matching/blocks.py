"""Splits two long sequences of words into blocks that can be aligned one by one, so that memory stays bounded.

An anchor is a run of three words that both sequences have. The longest chain of anchors that rises on both sides shows
roughly how the two correspond, and the blocks end on anchors of that chain.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_ANCHOR_WORDS = 3
_MAX_PLACES_PER_ANCHOR = 32  # of a phrase that the text repeats more often, only the likeliest places are tried
_BLOCK_WORDS = 200  # each stretch of this many words has one end of a block, if it has any anchor
_MAX_RUN_ANCHORS = 10  # a longer run counts as several
MAX_BLOCK_CELLS = 16_000_000  # a block's letters on one side, times those on the other. Each cell takes four bytes.

_Point = tuple[int, int]  # a position in the text's words, and one in the heard words


class Block(NamedTuple):
    """Some words of the text, and the heard words that they may match."""

    text: range
    heard: range


class _Run(NamedTuple):
    middle: _Point
    length: int  # in anchors


def split_into_blocks(text: Sequence[str], heard: Sequence[str]) -> Iterator[Block]:
    """Yields blocks in order. Words that lie in no block are too far from any anchor to have a match."""
    text_letters = [0, *itertools.accumulate(map(len, text))]
    heard_letters = [0, *itertools.accumulate(map(len, heard))]
    cuts = _choose_cuts(_chain_anchors(text, heard)) if max(len(text), len(heard)) > 2 * _BLOCK_WORDS else []
    points = [(0, 0), *cuts, (len(text), len(heard))]
    for (text_start, heard_start), (text_end, heard_end) in itertools.pairwise(points):
        text_size = text_letters[text_end] - text_letters[text_start]
        heard_size = heard_letters[heard_end] - heard_letters[heard_start]
        if (text_size + 1) * (heard_size + 1) <= MAX_BLOCK_CELLS:
            yield Block(range(text_start, text_end), range(heard_start, heard_end))
        else:
            text_ends = _take_ends(text_letters, text_start, text_end)
            yield from map(Block, text_ends, _take_ends(heard_letters, heard_start, heard_end))


def _take_ends(letters_before: Sequence[int], start: int, end: int) -> tuple[range, range]:
    """Returns the first and the last words between `start` and `end`, as many as fit one side of a block."""
    size = min(int(MAX_BLOCK_CELLS**0.5), (letters_before[end] - letters_before[start]) // 2)
    head_end = bisect.bisect_right(letters_before, letters_before[start] + size, start, end) - 1
    tail_start = bisect.bisect_left(letters_before, letters_before[end] - size, start, end)
    return range(start, head_end), range(max(tail_start, head_end), end)


def _list_phrases(words: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[first:] for first in range(_ANCHOR_WORDS)), strict=False)


def _chain_anchors(text: Sequence[str], heard: Sequence[str]) -> list[_Point]:
    """Returns the starts of the longest chain of anchors. This is the Hunt-Szymanski algorithm."""
    places_in_text = defaultdict(list)
    for position, phrase in enumerate(_list_phrases(text)):
        places_in_text[phrase].append(position)

    # For each length, the chain that ends earliest in the text. A chain is its last anchor and the chain before that.
    chains: list[tuple[_Point, object]] = []
    chain_ends: list[int] = []
    for heard_position, phrase in enumerate(_list_phrases(heard)):
        places = places_in_text.get(phrase, [])
        nearest = bisect.bisect(places, heard_position * len(text) / len(heard))
        first = max(min(nearest - _MAX_PLACES_PER_ANCHOR // 2, len(places) - _MAX_PLACES_PER_ANCHOR), 0)
        # In falling order, two places of one heard phrase cannot extend each other.
        for text_position in reversed(places[first : first + _MAX_PLACES_PER_ANCHOR]):
            length = bisect.bisect_left(chain_ends, text_position)
            if chain_ends[length : length + 1] != [text_position]:
                chain_ends[length : length + 1] = [text_position]
                chains[length : length + 1] = [
                    ((text_position, heard_position), chains[length - 1] if length else None)
                ]

    anchors = []
    chain: object = chains[-1] if chains else None
    while isinstance(chain, tuple):
        anchor, chain = chain
        anchors.append(anchor)
    return anchors[::-1]


def _choose_cuts(anchors: Sequence[_Point]) -> list[_Point]:
    """Returns where the blocks end: inside long runs of anchors, since those are no chance matches."""
    runs = list(_list_runs(anchors))
    cuts = set()
    for _, candidates in itertools.groupby(runs, lambda run: sum(run.middle) // (2 * _BLOCK_WORDS)):
        cuts.add(max(candidates, key=lambda run: run.length).middle)
    # A long stretch without anchors gets a block to itself, so that little is lost if that block is too large.
    for before, after in itertools.pairwise([None, *runs, None]):
        if before is None or after is None or sum(after.middle) - sum(before.middle) > 2 * _BLOCK_WORDS:
            cuts.update(run.middle for run in (before, after) if run is not None)
    return sorted(cuts)


def _list_runs(anchors: Sequence[_Point]) -> Iterator[_Run]:
    """Yields the runs of anchors that follow each other word by word. A lone anchor is none."""
    # Along a run, both positions rise by one with each anchor.
    for _, run in itertools.groupby(enumerate(anchors), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
        points = [point for _, point in run]
        for first in range(0, len(points) - 1, _MAX_RUN_ANCHORS):
            part = points[first : first + _MAX_RUN_ANCHORS]
            text_position, heard_position = part[len(part) // 2]
            yield _Run((text_position + 1, heard_position + 1), len(part))
