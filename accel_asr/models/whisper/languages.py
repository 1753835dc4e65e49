"""The ways in which data names a language, and the codes that Whisper has for them."""

from collections.abc import Iterator
from functools import cache

from babel import Locale, localedata
from babel.core import get_global
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

_OTHER_CODES = {"jv": "jw", "iw": "he", "nb": "no", "fil": "tl", "cmn": "zh", "zh-hk": "yue", "farsi": "fa"}
_LONGEST_CODE = 3  # letters, in ISO 639


def spelled(language: str) -> str:
    return language.strip().lower().removeprefix("<|").removesuffix("|>").replace("_", "-")


def candidate_names(language: str) -> Iterator[str]:
    """Yields what the language may be called, the most literal first. For "deu_Latn", one of these is "de"."""
    whole = spelled(language)
    names = whole, whole.partition("-")[0]
    for name in names:
        yield from _with_whispers_codes(name)
    for name in names:
        if code := _standard_codes().get(name):
            yield from _with_whispers_codes(code)


def _with_whispers_codes(name: str) -> Iterator[str]:
    yield name
    yield from filter(None, (TO_LANGUAGE_CODE.get(name), _OTHER_CODES.get(name)))


@cache
def _standard_codes() -> dict[str, str]:
    """Maps three-letter codes, English names, and the own names of Whisper's languages to their shortest codes."""
    codes = {name: code for code, name in Locale("en").languages.items()}
    codes |= {Locale(code).get_language_name(): code for code in LANGUAGES if localedata.exists(code)}
    codes |= get_global("language_aliases")
    return {spelled(name): spelled(code).partition("-")[0] for name, code in codes.items() if name}


def whisper_has_language(language: str) -> bool:
    return any(name in LANGUAGES for name in candidate_names(language))


def is_language(language: str) -> bool:
    """Whether it is a language's name or has the form of a code. A misspelt name is neither."""
    whole = spelled(language)
    return whole in _standard_codes() or len(whole.partition("-")[0]) <= _LONGEST_CODE
