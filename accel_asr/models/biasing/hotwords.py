"""Reads the user's hotwords, and scores a growing text by the hotwords in it."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from accel_asr.errors import UserError
from accel_asr.models.biasing.spelling import fold_words
from accel_asr.scoring.unspaced import is_wide
from accel_asr.utils.text import format_count, format_list

_MAX_FILE_BYTES = 2_000_000  # about 100,000 phrases
_MAX_PHRASE_CHARACTERS = 200
_MAX_LISTED_PHRASES = 10
_SEPARATORS = ",;\t|，；、"
_COMMENT = re.compile(r"#+(\s|$)")
_IN_SINGLE_QUOTES = re.compile(r"['‘](.*\w.*)['’]")
_TRAILING_WEIGHT = re.compile(r":\s*-?\d*\.?\d+$")  # as in sherpa-onnx's "Lovelace :2.5"
_CHOICES_PER_LETTER = 10  # a letter is about as surprising as a choice among this many
_MIN_COUNTED_LETTERS = 0.5
# With a larger bonus, hypotheses that wait inside a long hotword would push all others out of the beam, and the
# words after "Massachusetts" would be lost because of "Massachusetts General Hospital".
_MAX_COUNTED_LETTERS = 5
_WIDE_CHARACTER_LETTERS = 3  # a Han character or a Korean syllable is about as much speech as this many letters


class Hotword(NamedTuple):
    """A phrase as the user wrote it."""

    text: str
    place: str  # its file and line, for messages


def read_hotwords(source: Path | Sequence[str]) -> list[Hotword]:
    """Returns the phrases of `decode.hotwords` in their order, each once."""
    if isinstance(source, Path):
        entries = list(_read_file(source))
    else:
        entries = [_parse_phrase(phrase.strip(), "decode.hotwords") for phrase in source]
    by_words: dict[tuple[str, ...], Hotword] = {}
    for hotword in entries:
        by_words.setdefault(tuple(fold_words(hotword.text)), hotword)
    if not by_words:
        raise UserError(f"{source}: decode.hotwords names a file without any phrase.")
    return list(by_words.values())


def _read_file(path: Path) -> Iterator[Hotword]:
    """Yields the phrase on each line. Empty lines are skipped, and so are those that start with "# "."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UserError(f"{path}: decode.hotwords takes at most 2 MB. For a whole vocabulary, use decode.lm.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(
            f"{path}: cannot read decode.hotwords: {error.strerror}. It takes a file, or a list in square brackets."
        ) from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line_number}: this is not UTF-8. Save the hotwords as UTF-8 text.") from None
    if "\0" in text:
        raise UserError(f"{path}: this is not UTF-8 text. Save the hotwords as UTF-8 text.")
    for line_number, line in enumerate(text.split("\n"), 1):
        phrase = line.strip(f' "{_SEPARATORS}').strip()  # a spreadsheet adds quotes, and separators for empty cells
        if phrase and not _COMMENT.match(phrase):
            yield _parse_phrase(phrase, f"{path}:{line_number}")


def _parse_phrase(phrase: str, place: str) -> Hotword:
    """Refuses text that may be more than one phrase, and removes quotation marks around it."""
    if len(phrase) > _MAX_PHRASE_CHARACTERS:
        raise UserError(f"{place}: a hotword may have at most {_MAX_PHRASE_CHARACTERS} characters.")
    if separators := [separator for separator in (*_SEPARATORS, " # ") if separator in phrase]:
        raise UserError(
            f'{place}: "{phrase}" has a {separators[0]!r}, so it may hold several phrases or columns. '
            "Give each phrase its own line or entry. Punctuation inside a phrase can be left out."
        )
    if _TRAILING_WEIGHT.search(phrase):
        raise UserError(f"{place}: a hotword has no weight of its own. Remove it, and set decode.hotword_weight.")
    if not fold_words(phrase):
        raise UserError(f'{place}: the hotword "{phrase}" has no letter.')
    quoted = _IN_SINGLE_QUOTES.fullmatch(phrase)
    return Hotword(quoted[1] if quoted else phrase, place)


def check_spelling(hotwords: Iterable[Hotword], alphabet: frozenset[str]) -> None:
    """Raises `UserError` for hotwords with characters that the model cannot write."""
    lines = []
    for hotword in hotwords:
        if missing := sorted(set("".join(fold_words(hotword.text))) - alphabet):
            characters = format_list(f'"{character}"' for character in missing)
            lines.append(f'{hotword.place}: the model cannot write "{hotword.text}", since no token has {characters}.')
    if lines:
        advice = f"Remove {format_count(len(lines), 'such hotword')}, or spell them with the model's letters."
        raise UserError("\n".join([*lines[:_MAX_LISTED_PHRASES], advice]))


class HotwordScorer:
    """Adds a bonus for each hotword in a folded text. Only whole words match.

    The bonus is `weight` for each letter, less the few letters that some hotword of so long a list has by chance.
    At most five letters count.
    A hotword that has only begun already earns its share, or the beam would drop it before it is complete. That share
    is taken back if the text goes on otherwise.

    The state is the longest end of the text that begins some hotword, as in the Aho-Corasick algorithm.
    """

    start = " "

    def __init__(self, hotwords: Sequence[Hotword], weight: float) -> None:
        self._weight = weight
        self.max_lead = weight * _MAX_COUNTED_LETTERS
        self._bonuses = {}  # by phrase, with a space at each end
        self._shares: dict[str, float] = {}  # by the beginning of a phrase
        chance_letters = math.log(len(hotwords), _CHOICES_PER_LETTER)
        for hotword in hotwords:
            phrase = f" {' '.join(fold_words(hotword.text))} "
            *letters_so_far, letters = itertools.accumulate(map(count_letters, phrase), initial=0)
            bonus = weight * max(letters - chance_letters, _MIN_COUNTED_LETTERS)
            self._bonuses[phrase] = min(bonus, self.max_lead)
            for length, written in enumerate(letters_so_far):
                share = min(bonus * written / letters, self.max_lead)
                self._shares[phrase[:length]] = max(self._shares.get(phrase[:length], 0), share)

    def advance(self, state: str, text: str) -> tuple[str, float]:
        """Returns the state after more folded text, and what that text adds to the score."""
        gain = -self._shares[state]
        for character in text:
            if character == " " and state.endswith(" "):
                continue
            state += character
            if character == " ":
                gain += sum(self._bonuses.get(state[start:], 0) for start in range(len(state)))
            while state not in self._shares:
                state = state[1:]
        return state, gain + self._shares[state]

    def finish(self, state: str) -> float:
        """Returns what the end of the text adds."""
        state, gain = self.advance(state, " ")
        return gain - self._shares[state]

    def lead(self, state: str) -> float:
        return self._shares[state]

    def max_gain(self, text: str) -> float:
        """Returns about the most that this text can add."""
        return self._weight * count_letters(text)


def count_letters(text: str) -> int:
    return sum(_WIDE_CHARACTER_LETTERS if is_wide(character) else 1 for character in text if character != " ")
