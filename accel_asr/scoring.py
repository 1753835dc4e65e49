"""Text normalisation, and word, character and mixed error rates."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from rapidfuzz.distance import Levenshtein

from accel_asr.errors import import_extra

_SPECIAL_TOKEN = re.compile(r"<\|[^|<>]*\|>")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_LOOSE_APOSTROPHE = re.compile(r"(?<!\S)'+|'+(?!\S)")
# The scripts that put no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U000323af"
)
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_MIXED_UNIT = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_MARK = "\0"  # where punctuation stood; no manifest holds it
_MARK_IN_UNSPACED_TEXT = re.compile(f"(?<=[{_UNSPACED}]){_MARK}+ ?(?=[{_UNSPACED}])")

UNITS: dict[str, Callable[[str], Sequence[str]]] = {"wer": str.split, "cer": str, "mer": _MIXED_UNIT.findall}
RATES = tuple(UNITS)


def normalize(text: str, normalizer: str) -> str:
    """`basic` folds case and drops punctuation. Combining marks stay: in many scripts they are the vowels."""
    text = _TAG.sub(" ", _SPECIAL_TOKEN.sub(" ", text))
    if normalizer == "basic":
        text = "".join(map(_without_punctuation, text.replace("’", "'")))
        text = _MARK_IN_UNSPACED_TEXT.sub("", text).replace(_MARK, " ")
        text = _LOOSE_APOSTROPHE.sub("", unicodedata.normalize("NFKC", text).lower())
    elif normalizer == "english":
        text = _english()(text)
    return " ".join(unicodedata.normalize("NFC", text).split())


@functools.cache
def _english() -> Callable[[str], str]:
    return import_extra("whisper_normalizer.english", "pretrained").EnglishTextNormalizer()


def _without_punctuation(character: str) -> str:
    if character == "'" or unicodedata.category(character)[0] not in "PS":
        return character
    # Scripts without spaces must not gain one where a comma stood: it would count as a character.
    return "" if unicodedata.east_asian_width(character) in ("W", "F") else _MARK


def errors_of(reference: str, hypothesis: str, normalizer: str) -> dict[str, tuple[int, int]]:
    """For each rate, the errors and the reference's length."""
    ours, theirs = normalize(reference, normalizer), normalize(hypothesis, normalizer)
    return {rate: (Levenshtein.distance(units(ours), units(theirs)), len(units(ours))) for rate, units in UNITS.items()}


def error_rates(pairs: Iterable[tuple[str, str]], normalizer: str) -> dict[str, float]:
    """In percent, over (reference, hypothesis) pairs.

    CER counts spaces, as jiwer does. The mixed rate counts characters in scripts without spaces, and words in others.
    """
    errors, lengths = Counter[str](), Counter[str]()
    for pair in pairs:
        for rate, (count, length) in errors_of(*pair, normalizer).items():
            errors[rate], lengths[rate] = errors[rate] + count, lengths[rate] + length
    return {rate: 100 * errors[rate] / max(lengths[rate], 1) for rate in RATES}


def is_unspaced(text: str) -> bool:
    """Whether most of it is in a script without spaces, taking such a character for as much as a word."""
    return 2 * len(_UNSPACED_CHARACTER.findall(text)) > len(_MIXED_UNIT.findall(text))


def _needs_no_space(character: str) -> bool:
    is_wide_mark = unicodedata.category(character)[0] == "P" and unicodedata.east_asian_width(character) in ("W", "F")
    return is_wide_mark or is_unspaced(character)


def join(texts: Iterable[str]) -> str:
    """With a space at each seam, unless the script has none."""
    whole = ""
    for text in filter(None, texts):
        seamless = not whole or all(map(_needs_no_space, (whole[-1], text[0])))
        whole += text if seamless else f" {text}"
    return whole
