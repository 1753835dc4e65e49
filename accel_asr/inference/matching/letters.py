"""Aligns the letters of a text with those that a model heard, and skips whole stretches that only one side has.

It is an edit distance with one more move. A skip passes over any number of whole words of one side for a fixed cost,
so a missing paragraph costs no more than a missing sentence. Skips are cheapest at pauses and at the ends of sentences.
Letters are compared, and not words, because a model that mishears a word still gets most of its letters.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_asr.inference.matching.spelling import WILDCARD, is_optional

# Scores are whole numbers, so that the way back through the table can compare them exactly.
LETTER_SCORE = 10  # gained for a letter that both sides have, and lost for one that differs or that one side lacks
_SKIP_END_COST = 15  # at each end of a skip
_MID_SENTENCE_COST = 5  # more, for an end that is not at a sentence's end
_MID_SPEECH_COST = 25  # more, for an end that is not at a pause. It falls with the pause's length.
_PAUSE_IN_WORD_COST = 30
_FULL_PAUSE_SECONDS = 0.4
_IMPOSSIBLE = 1 << 28

_Scores = NDArray[np.int32]


class Move(Enum):
    """What a step of the alignment does with its letters."""

    MATCH = auto()
    WILDCARD = auto()  # one of the two letters is a wildcard
    SUBSTITUTE = auto()
    DROP = auto()  # only one side has the letter
    SKIP = auto()  # only one side has these words


class Step(NamedTuple):
    """A move, with the indices of the words whose letters it takes."""

    move: Move
    text: range
    heard: range


@dataclass(frozen=True)
class _Side:
    """The letters of the text, or the heard ones."""

    letters: _Scores  # as code points
    drop_costs: _Scores  # of leaving each letter without a partner
    skip_costs: _Scores  # of starting or ending a skip before each letter, and after the last
    word_indices: list[int]  # of each letter, and then the number of words

    @classmethod
    def of(cls, words: Sequence[str], boundary_costs: Sequence[float]) -> "_Side":
        """`boundary_costs` are those of a skip's end before each word, and after the last. No word may be empty."""
        text = "".join(words)
        skip_costs = np.full(len(text) + 1, _IMPOSSIBLE, np.int32)
        skip_costs[[0, *itertools.accumulate(map(len, words))]] = boundary_costs
        return cls(
            letters=np.array(list(map(ord, text)), np.int32),
            drop_costs=np.array([0 if is_optional(letter) else LETTER_SCORE for letter in text], np.int32),
            skip_costs=skip_costs,
            word_indices=[*(index for index, word in enumerate(words) for _ in word), len(words)],
        )

    def word_at(self, letter: int) -> range:
        return range(self.word_indices[letter], self.word_indices[letter] + 1)


def align_letters(
    text: Sequence[str], sentence_starts: Sequence[bool], heard: Sequence[str], pauses: Sequence[float]
) -> list[Step]:
    """Returns the steps of the best alignment of two lists of spellings. Optional letters that are dropped have none.

    `sentence_starts` and `pauses` (in seconds) have an entry before each word of their side, and one after the last.
    """
    text_side = _Side.of(text, [_SKIP_END_COST + (0 if starts else _MID_SENTENCE_COST) for starts in sentence_starts])
    heard_side = _Side.of(heard, [_MID_SPEECH_COST * max(1 - pause / _FULL_PAUSE_SECONDS, 0) for pause in pauses])
    table = _Table(text_side, heard_side)
    return list(table.walk_back())[::-1]


class _Table:
    """The best score of aligning the first i letters of the text with the first j heard letters, for all i and j."""

    def __init__(self, text: _Side, heard: _Side) -> None:
        self._text = text
        self._heard = heard
        self._is_heard_wildcard = heard.letters == ord(WILDCARD)
        # A heard letter that follows a pause should not continue a word of the text. Otherwise a stray letter could
        # tie two sentences together, and the recording could not be cut between them.
        self._pause_costs = np.where(heard.skip_costs[:-1] == 0, _PAUSE_IN_WORD_COST, 0).astype(np.int32)
        self._scores = np.empty((len(text.letters) + 1, len(heard.letters) + 1), np.int32)
        self._fill()

    def _starts_word(self, row: int) -> bool:
        return bool(self._text.skip_costs[row] < _IMPOSSIBLE)

    def _pair_scores(self, letter: int, columns: slice = slice(None)) -> _Scores:
        """Returns the scores of pairing one letter of the text with heard letters."""
        code = self._text.letters[letter]
        scores = np.where(self._heard.letters[columns] == code, np.int32(LETTER_SCORE), np.int32(-LETTER_SCORE))
        scores[self._is_heard_wildcard[columns] | (code == ord(WILDCARD))] = 0
        return scores if self._starts_word(letter) else scores - self._pause_costs[columns]

    def _fill(self) -> None:
        text = self._text
        heard = self._heard
        # The cost of dropping all heard letters before each column, between two words of the text and inside one.
        drop_totals = {
            True: np.pad(heard.drop_costs.cumsum(dtype=np.int32), (1, 0)),
            False: np.pad((heard.drop_costs + self._pause_costs).cumsum(dtype=np.int32), (1, 0)),
        }
        skipping_text = np.full(self._scores.shape[1], -_IMPOSSIBLE, np.int32)  # the best start of a skip, by column
        for row, scores in enumerate(self._scores):
            if row == 0:
                scores[:] = -drop_totals[True]
            else:
                above = self._scores[row - 1]
                scores[:] = above - text.drop_costs[row - 1]
                np.maximum(scores[1:], above[:-1] + self._pair_scores(row - 1), out=scores[1:])
            starts_word = self._starts_word(row)
            totals = drop_totals[starts_word]
            if starts_word:
                skip_costs = text.skip_costs[row] + heard.skip_costs
                np.maximum(scores, skipping_text - skip_costs, out=scores)
                scores[:] = np.maximum.accumulate(scores + totals) - totals
                np.maximum(scores, np.maximum.accumulate(scores - skip_costs) - skip_costs, out=scores)
            scores[:] = np.maximum.accumulate(scores + totals) - totals
            if starts_word:
                np.maximum(skipping_text, scores - skip_costs, out=skipping_text)

    def walk_back(self) -> Iterator[Step]:
        """Yields the steps of the best alignment, from the last to the first."""
        text = self._text
        heard = self._heard
        scores = self._scores
        row, column = (size - 1 for size in scores.shape)
        while row or column:
            score = scores[row, column]
            if self._starts_word(row) and heard.skip_costs[column] < _IMPOSSIBLE:
                first_row, first_column = self._find_skip_start(row, column)
                if (first_row, first_column) != (row, column):
                    text_words = range(text.word_indices[first_row], text.word_indices[row])
                    yield Step(
                        Move.SKIP, text_words, range(heard.word_indices[first_column], heard.word_indices[column])
                    )
                    row, column = first_row, first_column
                    continue
            # Free drops come first, so that a wildcard or a digit takes a letter only if that gains something.
            if row and not text.drop_costs[row - 1] and score == scores[row - 1, column]:
                row -= 1
            elif column and self._is_free_heard_drop(row, column):
                column -= 1
            elif row and column and score == scores[row - 1, column - 1] + self._pair_score(row - 1, column - 1):
                row -= 1
                column -= 1
                yield Step(self._name_pair(row, column), text.word_at(row), heard.word_at(column))
            elif row and score == scores[row - 1, column] - text.drop_costs[row - 1]:
                row -= 1
                yield Step(Move.DROP, text.word_at(row), range(0))
            else:
                column -= 1
                if heard.drop_costs[column]:
                    yield Step(Move.DROP, range(0), heard.word_at(column))

    def _is_free_heard_drop(self, row: int, column: int) -> bool:
        return not self._heard.drop_costs[column - 1] and self._scores[row, column] == self._scores[row, column - 1]

    def _pair_score(self, text_letter: int, heard_letter: int) -> int:
        return int(self._pair_scores(text_letter, slice(heard_letter, heard_letter + 1))[0])

    def _name_pair(self, text_letter: int, heard_letter: int) -> Move:
        codes = (self._text.letters[text_letter], self._heard.letters[heard_letter])
        if ord(WILDCARD) in codes:
            return Move.WILDCARD
        return Move.MATCH if codes[0] == codes[1] else Move.SUBSTITUTE

    def _find_skip_start(self, row: int, column: int) -> tuple[int, int]:
        """Returns the cell from which a skip reaches this cell with its score, or this cell if there is none."""
        text_costs = self._text.skip_costs
        heard_costs = self._heard.skip_costs
        score_in_skip = self._scores[row, column] + text_costs[row] + heard_costs[column]
        rows = np.flatnonzero(self._scores[:row, column] - text_costs[:row] - heard_costs[column] == score_in_skip)
        if len(rows):
            return int(rows[-1]), column
        columns = np.flatnonzero(self._scores[row, :column] - text_costs[row] - heard_costs[:column] == score_in_skip)
        return (row, int(columns[-1])) if len(columns) else (row, column)
