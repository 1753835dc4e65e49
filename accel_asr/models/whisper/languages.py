"""Maps the many ways in which data names a language, such as "deu_Latn" or "German", to Whisper's codes."""

from collections.abc import Iterator
from functools import cache

from babel import Locale, localedata
from babel.core import get_global
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

# Maps common codes and names to the different code that Whisper uses for the same language.
_WHISPER_ALIASES = {"jv": "jw", "iw": "he", "nb": "no", "fil": "tl", "cmn": "zh", "zh-hk": "yue", "farsi": "fa"}
_MAX_CODE_LETTERS = 3  # the length of the longest ISO 639 language codes


def normalize_language(language: str) -> str:
    """Returns the name in lower case, with hyphens for underscores, and without the brackets of a token."""
    return language.strip().lower().removeprefix("<|").removesuffix("|>").replace("_", "-")


def candidate_names(language: str) -> Iterator[str]:
    """Yields the names that Whisper might know the language by, the most literal first.

    For "deu_Latn", these include "deu-latn", "deu" and "de".
    """
    full_name = normalize_language(language)
    names = [full_name, _without_subtags(full_name)]
    for name in names:
        yield from _with_whisper_codes(name)
    for name in names:
        if code := _standard_codes().get(name):
            yield from _with_whisper_codes(code)


def whisper_has_language(language: str) -> bool:
    """Returns whether the published multilingual models have a token for the language."""
    return any(name in LANGUAGES for name in candidate_names(language))


def is_language(language: str) -> bool:
    """Returns whether the text is a language's name, or is short enough to be a code. A misspelt name is neither."""
    name = normalize_language(language)
    return name in _standard_codes() or len(_without_subtags(name)) <= _MAX_CODE_LETTERS


def _without_subtags(name: str) -> str:
    """Drops the region and the script, so that "de-at" becomes "de"."""
    return name.partition("-")[0]


def _with_whisper_codes(name: str) -> Iterator[str]:
    """Yields the name itself, and then any code that Whisper uses in its place."""
    yield name
    for aliases in (TO_LANGUAGE_CODE, _WHISPER_ALIASES):
        if name in aliases:
            yield aliases[name]


@cache
def _standard_codes() -> dict[str, str]:
    """Maps English names, the native names of Whisper's languages, and three-letter codes to the shortest ISO code."""
    codes = {name: code for code, name in Locale("en").languages.items()}
    codes |= {Locale(code).get_language_name(): code for code in LANGUAGES if localedata.exists(code)}
    codes |= get_global("language_aliases")  # Babel's table of equivalent codes, such as "deu" for "de"
    return {
        normalize_language(name): _without_subtags(normalize_language(code)) for name, code in codes.items() if name
    }
