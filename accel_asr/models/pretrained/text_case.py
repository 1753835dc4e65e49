"""The letter case that transcripts are converted to before they are tokenized. `model.text_case` sets it."""

import unicodedata
from collections.abc import Iterable


def convert_case(text: str, case: str) -> str:
    """Returns the text in the given case, which is "lower", "upper" or "keep"."""
    if case == "lower":
        return text.lower()
    if case == "upper":
        return text.upper()
    return text


def normalize_text(text: str, case: str) -> str:
    """Returns the text as it is tokenized: in the vocabulary's letter case, and with accents composed."""
    return unicodedata.normalize("NFC", convert_case(text, case))


def find_vocabulary_case(tokens: Iterable[str]) -> str | None:
    """Returns "upper" or "lower" if all letters of a vocabulary have that case. Tokens like "<s>" do not count."""
    letters = "".join(token for token in tokens if len(token) < len("<s>") or token[0] not in "<[")
    if letters.isupper():
        return "upper"
    return "lower" if letters.islower() else None


def choose_subword_case(setting: str, transcripts: Iterable[str]) -> str:
    """Resolves `model.text_case` for a model with a subword vocabulary.

    "auto" lowers a corpus that is all in capitals. A subword tokenizer splits capitals nearly letter by letter, and the
    model learns such sequences slowly and badly.
    """
    if setting != "auto":
        return setting
    return "lower" if " ".join(transcripts).isupper() else "keep"


def describe_case(case: str) -> list[str]:
    """Returns the note for the run's summary if the transcripts are converted, and otherwise no note."""
    if case == "keep":
        return []
    return [f'transcripts are learnt in {case} case; model.text_case = "keep" does not']
