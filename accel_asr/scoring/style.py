"""Measures how often hypotheses have capitals and punctuation, which the error rates ignore."""

import unicodedata
from collections.abc import Iterable

_APOSTROPHE = "'"  # even an unpunctuated text has it, as in "don't"


def style_shares(hypotheses: Iterable[str]) -> dict[str, float]:
    """Returns the shares of the hypotheses that are "cased" and "punctuated". Empty ones are not counted.

    A cased text has both capitals and small letters, so a text that is all in capitals is not.
    """
    texts = [text for text in hypotheses if text]
    cased = sum(text != text.lower() and text != text.upper() for text in texts)
    punctuated = sum(any(map(_is_punctuation, text)) for text in texts)
    return {"cased": cased / max(len(texts), 1), "punctuated": punctuated / max(len(texts), 1)}


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character) == "Po" and character != _APOSTROPHE
