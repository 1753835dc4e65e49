"""Maps the many ways in which data names a language, such as "deu_Latn" or "German", to Whisper's codes."""

from collections.abc import Iterator

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from accel_asr.models.pretrained.languages import normalize_language, standard_codes, without_subtags

# Maps common codes and names to the different code that Whisper uses for the same language.
_WHISPER_ALIASES = {"jv": "jw", "iw": "he", "nb": "no", "fil": "tl", "cmn": "zh", "zh-hk": "yue", "farsi": "fa"}
_MAX_CODE_LETTERS = 3  # the length of the longest ISO 639 language codes


def candidate_names(language: str) -> Iterator[str]:
    """Yields the names that Whisper might know the language by, the most literal first.

    For "deu_Latn", these include "deu-latn", "deu" and "de".
    """
    full_name = normalize_language(language)
    names = [full_name, without_subtags(full_name)]
    for name in names:
        yield from _with_whisper_codes(name)
    for name in names:
        if code := standard_codes().get(name):
            yield from _with_whisper_codes(code)


def whisper_has_language(language: str) -> bool:
    """Returns whether the published multilingual models have a token for the language."""
    return any(name in LANGUAGES for name in candidate_names(language))


def is_language(language: str) -> bool:
    """Returns whether the text is a language's name, or is short enough to be a code. A misspelt name is neither."""
    name = normalize_language(language)
    return name in standard_codes() or len(without_subtags(name)) <= _MAX_CODE_LETTERS


def _with_whisper_codes(name: str) -> Iterator[str]:
    """Yields the name itself, and then any code that Whisper uses in its place."""
    yield name
    for aliases in (TO_LANGUAGE_CODE, _WHISPER_ALIASES):
        if name in aliases:
            yield aliases[name]
