"""Matches the many ways in which data names a language, such as "deu_Latn" or "German", with a model's own codes."""

from collections.abc import Collection
from functools import cache

from babel import Locale, localedata
from babel.core import get_global
from transformers.models.whisper.tokenization_whisper import LANGUAGES as WIDELY_SPOKEN


def normalize_language(language: str) -> str:
    """Returns the name in lower case, with hyphens for underscores, and without the brackets of a token."""
    return language.strip().lower().removeprefix("<|").removesuffix("|>").replace("_", "-")


def without_subtags(name: str) -> str:
    """Drops the region and the script, so that "de-at" becomes "de"."""
    return name.partition("-")[0]


def standard_code(language: str) -> str:
    """Returns the language's shortest ISO code. An unknown name is only normalised."""
    name = normalize_language(language)
    bare_name = without_subtags(name)
    return standard_codes().get(name) or standard_codes().get(bare_name, bare_name)


def find_codes(language: str, codes: Collection[str]) -> list[str]:
    """Returns those of a model's codes that mean the language. There are several if it has one for each script."""
    name = normalize_language(language)
    for spelling in (name, without_subtags(name)):
        if literal := [code for code in codes if normalize_language(code) == spelling]:
            return literal
    return [code for code in codes if standard_code(code) == standard_code(language)]


def english_name(code: str) -> str:
    """Returns a language's usual name in English, such as "Filipino" for both "fil" and "tl"."""
    return english_names().get(standard_code(code), english_names()[code])


@cache
def english_names() -> dict[str, str]:
    """Maps each language's code to its name in English."""
    return {code: name for code, name in Locale("en").languages.items() if "_" not in code}


@cache
def standard_codes() -> dict[str, str]:
    """Maps English names, the native names of large languages, and three-letter codes to the shortest ISO code."""
    codes = {name: code for code, name in Locale("en").languages.items()}
    codes |= {Locale(code).get_language_name(): code for code in WIDELY_SPOKEN if localedata.exists(code)}
    # A code goes before a name that is spelled like it: "ga" is Irish, and not the language Ga.
    codes = {name: code for name, code in codes.items() if name and name.lower() not in english_names()}
    codes |= get_global("language_aliases")  # Babel's table of equivalent codes, such as "deu" for "de"
    return {normalize_language(name): without_subtags(normalize_language(code)) for name, code in codes.items()}
