"""Recognises, splits and joins text in unspaced scripts: those that put no spaces between words, like Chinese."""

import re
import unicodedata
from collections.abc import Iterable

# The characters of the unspaced scripts, as ranges to put between the brackets of a regular expression.
UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao and Tibetan
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3005-\u3007"  # the ideographic iteration mark, closing mark and zero
    "\u3040-\u30ff"  # hiragana and katakana
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"  # Han
    "\uff66-\uff9f"  # half-width katakana
    "\U00020000-\U000323af"  # rare Han
)
UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")

_MIXED_UNIT = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")  # in "我用 Python", it matches "我", "用" and "Python"


def split_mixed_units(text: str) -> list[str]:
    """Splits text into the units of the mixed error rate: characters in unspaced scripts, and words in others."""
    return _MIXED_UNIT.findall(text)


def find_words(text: str) -> list[tuple[int, int]]:
    """Returns where each word starts and ends. In an unspaced script, a word is a letter with the marks after it."""
    spans: list[tuple[int, int]] = []
    for unit in _MIXED_UNIT.finditer(text):
        start, end = unit.span()
        if spans and spans[-1][1] == start and not any(map(str.isalnum, unit[0])):
            start, _ = spans.pop()
        spans.append((start, end))
    return spans


def is_unspaced(text: str) -> bool:
    """Returns whether the characters of unspaced scripts outnumber the text's words in other scripts."""
    # The units are those characters and those words together, so this asks whether the characters are over half.
    return 2 * len(UNSPACED_CHARACTER.findall(text)) > len(split_mixed_units(text))


def is_wide(character: str) -> bool:
    """Returns whether a character is as wide as a Han character, like the punctuation of Chinese and Japanese."""
    return unicodedata.east_asian_width(character) in ("W", "F")


def join(texts: Iterable[str]) -> str:
    """Joins the texts with spaces, except between two characters of unspaced scripts. Empty texts are skipped."""
    joined = ""
    for text in texts:
        if not text:
            continue
        if joined and (_needs_space(joined[-1]) or _needs_space(text[0])):
            joined += " "
        joined += text
    return joined


def _needs_space(character: str) -> bool:
    """Returns whether a text that starts or ends with this character needs a space between it and its neighbour."""
    is_wide_punctuation = unicodedata.category(character).startswith("P") and is_wide(character)
    return not (is_wide_punctuation or is_unspaced(character))
