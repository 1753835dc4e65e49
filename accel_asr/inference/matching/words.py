"""Matches the words of a text with the words that a model heard."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from accel_asr.inference.matching.blocks import split_into_blocks
from accel_asr.inference.matching.letters import Move, Step, align_letters
from accel_asr.inference.matching.spelling import is_optional, spell_words
from accel_asr.scoring.unspaced import UNSPACED_CHARACTER, find_words

_SENTENCE_END = re.compile(r"[.!?:;…。！？；।؟]\W*$")
_OPENING_MARKS = ("Ps", "Pi")  # the Unicode categories of opening brackets and quotation marks
_UNSPACED_CHARACTER_LETTERS = 2.5  # a Chinese character takes about as long to say as this many letters
_PAUSE_AT_EDGE_SECONDS = 1.0


@dataclass(frozen=True)
class SpelledText:
    """A text, divided into the words that can be spoken. Punctuation and tags stay with a word beside them."""

    text: str
    starts: list[int]  # where each word starts in the text, and then the text's length
    spellings: list[str]
    indices: list[int]  # each word's index among all of `find_words`

    @classmethod
    def of(cls, text: str, language: str | None, spans: Sequence[tuple[int, int]] | None = None) -> "SpelledText":
        """`spans` says where the words are, if `find_words` is not to decide that."""
        spans = find_words(text) if spans is None else spans
        all_spellings = spell_words([text[start:end] for start, end in spans], language)
        indices = [index for index, spelling in enumerate(all_spellings) if spelling]
        starts: list[int] = []
        for index in indices:
            first = index
            while first and not all_spellings[first - 1] and _is_opening(text[slice(*spans[first - 1])]):
                first -= 1
            starts.append(spans[first][0] if starts else 0)
        return cls(text, [*starts, len(text)], [all_spellings[index] for index in indices], indices)

    def __len__(self) -> int:
        return len(self.spellings)

    def quote(self, words: range) -> str:
        """Returns these words as the text has them."""
        return self.text[self.starts[words.start] : self.starts[words.stop]].strip()

    def starts_sentence(self, word: int) -> bool:
        """Returns whether a sentence ends before this word. The word may also be the one past the last."""
        return word in (0, len(self)) or bool(_SENTENCE_END.search(self.quote(range(word - 1, word))[-8:]))

    def count_letters(self, words: range) -> float:
        return count_letters("".join(self.spellings[words.start : words.stop]))


def count_letters(spelling: str) -> float:
    """Returns how much speech a spelling is, in letters. Numerals do not count."""
    letters = sum(not is_optional(letter) for letter in spelling)
    return letters + (_UNSPACED_CHARACTER_LETTERS - 1) * len(UNSPACED_CHARACTER.findall(spelling))


def _is_opening(word: str) -> bool:
    return all(unicodedata.category(character) in _OPENING_MARKS for character in word)


@dataclass(frozen=True)
class Match:
    """Words of the text, and the heard words that stand for them. Either range is empty if only one side has words."""

    text: range
    heard: range
    equal_letters: int = 0
    other_letters: int = 0  # that differ, or that only one side has
    is_skipped: bool = False  # whether the alignment passed over these words as a whole stretch

    @property
    def is_paired(self) -> bool:
        return bool(self.text and self.heard)


def agreement(matches: Iterable[Match]) -> float:
    """Returns the share of the letters on which the text and the model agree. It is 1 if they have only numerals."""
    equal_letters = 0
    all_letters = 0
    for match in matches:
        equal_letters += match.equal_letters
        all_letters += match.equal_letters + match.other_letters
    return equal_letters / all_letters if all_letters else 1.0


def match_words(text: SpelledText, heard: SpelledText, pauses: Sequence[float]) -> list[Match]:
    """Returns matches that cover both sides in order. `pauses` has the seconds between each two heard words."""
    all_pauses = [_PAUSE_AT_EDGE_SECONDS, *pauses, _PAUSE_AT_EDGE_SECONDS][: len(heard) + 1]
    builder = _MatchBuilder(text, heard)
    for block in split_into_blocks(text.spellings, heard.spellings):
        builder.skip_to(block.text.start, block.heard.start)
        steps = align_letters(
            text.spellings[block.text.start : block.text.stop],
            [text.starts_sentence(word) for word in range(block.text.start, block.text.stop + 1)],
            heard.spellings[block.heard.start : block.heard.stop],
            all_pauses[block.heard.start : block.heard.stop + 1],
        )
        builder.add_block(list(_shift_steps(steps, block.text.start, block.heard.start)))
        builder.leave_unpaired_to(block.text.stop, block.heard.stop)
    builder.skip_to(len(text), len(heard))
    return builder.matches


def _shift_steps(steps: Iterable[Step], text_offset: int, heard_offset: int) -> Iterator[Step]:
    for move, text, heard in steps:
        yield Step(
            move,
            range(text.start + text_offset, text.stop + text_offset),
            range(heard.start + heard_offset, heard.stop + heard_offset),
        )


class _MatchBuilder:
    """Turns the steps of letters into matches of words. Words are in one match if any of their letters are paired."""

    def __init__(self, text: SpelledText, heard: SpelledText) -> None:
        self.matches: list[Match] = []
        self._text = text
        self._heard = heard
        self._next_text = 0  # the first word of each side that is in no match yet
        self._next_heard = 0

    def add_block(self, steps: Sequence[Step]) -> None:
        # The letters that are counted for each word. A pair of letters counts for its word of the text.
        equal = Counter(step.text.start for step in steps if step.move is Move.MATCH)
        other = Counter(step.text.start for step in steps if step.move in (Move.SUBSTITUTE, Move.DROP) and step.text)
        other_heard = Counter(step.heard.start for step in steps if step.move is Move.DROP and step.heard)
        for move, text, heard in steps:
            if move is Move.SKIP:
                self.leave_unpaired_to(text.start, heard.start)
                self.skip_to(text.stop, heard.stop)
            elif move is not Move.DROP and (text.start >= self._next_text or heard.start >= self._next_heard):
                if text.start < self._next_text or heard.start < self._next_heard:  # one is in the last match already
                    last = self.matches.pop()
                    text = range(last.text.start, text.stop)
                    heard = range(last.heard.start, heard.stop)
                else:
                    self.leave_unpaired_to(text.start, heard.start)
                other_letters = sum(other[word] for word in text) + sum(other_heard[word] for word in heard)
                self._add(Match(text, heard, sum(equal[word] for word in text), other_letters))

    def skip_to(self, text_end: int, heard_end: int) -> None:
        self._add_one_sided(text_end, heard_end, is_skipped=True)

    def leave_unpaired_to(self, text_end: int, heard_end: int) -> None:
        self._add_one_sided(text_end, heard_end, is_skipped=False)

    def _add_one_sided(self, text_end: int, heard_end: int, is_skipped: bool) -> None:
        if text_end > self._next_text:
            words = range(self._next_text, text_end)
            letters = _count_required_letters(self._text, words)
            self._add(Match(words, range(self._next_heard, self._next_heard), 0, letters, is_skipped))
        if heard_end > self._next_heard:
            words = range(self._next_heard, heard_end)
            letters = _count_required_letters(self._heard, words)
            self._add(Match(range(self._next_text, self._next_text), words, 0, letters, is_skipped))

    def _add(self, match: Match) -> None:
        self.matches.append(match)
        self._next_text = match.text.stop
        self._next_heard = match.heard.stop


def _count_required_letters(side: SpelledText, words: range) -> int:
    return sum(not is_optional(letter) for word in words for letter in side.spellings[word])
