"""Spells words in the form in which a text is compared with what a model heard: letters only, in lower case.

A numeral or a symbol may be written out on the other side, in any language. So it gets wildcards, each of which stands
for one letter or for none.
"""

import unicodedata
from collections.abc import Sequence

from accel_asr import scoring

WILDCARD = "\0"  # no transcript has this character

_SPOKEN_PUNCTUATION = "%&@#§‰％"  # Unicode counts these as punctuation, and not as symbols
_SPOKEN_SYMBOL_CATEGORIES = ("Sc", "Sm")  # currencies and mathematics
_SILENT_SYMBOLS = "<>|~"  # in transcripts, these are markup
# "777" has 27 letters in English. A script without spaces needs up to two characters for a digit, as in "七百".
_WILDCARDS_PER_DIGIT = 10
_UNSPACED_WILDCARDS_PER_DIGIT = 3
_MAX_WILDCARDS = 80


def spell_words(words: Sequence[str], language: str | None) -> list[str]:
    """Returns the spelling of each word. It is empty for punctuation, and for a tag such as "[music]"."""
    is_unspaced = scoring.is_unspaced(" ".join(words))
    wildcards_per_digit = _UNSPACED_WILDCARDS_PER_DIGIT if is_unspaced else _WILDCARDS_PER_DIGIT
    spellings = {word: _spell(word, language, wildcards_per_digit) for word in set(words)}
    return [spellings[word] for word in words]


def _spell(word: str, language: str | None, wildcards_per_digit: int) -> str:
    normalized = scoring.normalize(word, "basic", language).replace(" ", "").replace("'", "")
    digit_count = sum(map(str.isdecimal, normalized))
    wildcards = WILDCARD * min(wildcards_per_digit * (digit_count + sum(map(_is_spoken_symbol, word))), _MAX_WILDCARDS)
    # The wildcards go where the number ends, as in "21st" and "1990s".
    position = max(
        (index + 1 for index, letter in enumerate(normalized) if letter.isdecimal()), default=len(normalized)
    )
    return normalized[:position] + wildcards + normalized[position:]


def _is_spoken_symbol(character: str) -> bool:
    if character in _SILENT_SYMBOLS:
        return False
    return character in _SPOKEN_PUNCTUATION or unicodedata.category(character) in _SPOKEN_SYMBOL_CATEGORIES


def is_optional(letter: str) -> bool:
    """Returns whether the other side may lack this letter of a spelling without being wrong."""
    return letter == WILDCARD or letter.isdecimal()
