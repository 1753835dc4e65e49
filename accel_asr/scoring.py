"""Text normalisation, and word and character error rates."""

import re
import unicodedata
from collections.abc import Iterable

from rapidfuzz.distance import Levenshtein

_SPECIAL_TOKEN = re.compile(r"<\|[^|<>]*\|>")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_LOOSE_APOSTROPHE = re.compile(r"(?<!\S)'+|'+(?!\S)")


def normalize(text: str, normalizer: str) -> str:
    """`basic` folds case and drops punctuation. Combining marks stay: in many scripts they are the vowels."""
    text = _TAG.sub(" ", _SPECIAL_TOKEN.sub(" ", text))
    if normalizer == "basic":
        text = "".join(map(_without_punctuation, text.replace("’", "'")))
        text = _LOOSE_APOSTROPHE.sub("", unicodedata.normalize("NFKC", text).lower())
    return " ".join(unicodedata.normalize("NFC", text).split())


def _without_punctuation(character: str) -> str:
    if character == "'" or unicodedata.category(character)[0] not in "PS":
        return character
    # Scripts without spaces must not gain one where their own, wide comma stood: it would count as a character.
    return "" if unicodedata.east_asian_width(character) in ("W", "F") else " "


def error_rates(pairs: Iterable[tuple[str, str]], normalizer: str) -> dict[str, float]:
    """WER and CER in percent over (reference, hypothesis) pairs. CER counts spaces, as jiwer does."""
    word_errors = words = character_errors = characters = 0
    for pair in pairs:
        reference, hypothesis = (normalize(text, normalizer) for text in pair)
        word_errors += Levenshtein.distance(reference.split(), hypothesis.split())
        words += len(reference.split())
        character_errors += Levenshtein.distance(reference, hypothesis)
        characters += len(reference)
    return {"wer": 100 * word_errors / max(words, 1), "cer": 100 * character_errors / max(characters, 1)}
