"""Tells whether version 1 of the scoring, that of the first release, would have normalised a text differently.

A run that was scored by version 1 keeps its earlier error rates when it resumes, unless its text is affected (see
`training/resume/scoring_changes.py`). Each check here matches one rule that version 2 added to `normalization.py`.
"""

import unicodedata
from collections.abc import Iterable

from accel_asr.scoring import normalization
from accel_asr.scoring.unspaced import UNSPACED_CHARACTER

# Version 1 had no special rule for these.
_NEWLY_HANDLED_PATTERNS = (
    normalization.APOSTROPHE_VARIANT,
    normalization.INVISIBLE_CHARACTER,
    normalization.PUNCTUATION_INSIDE_WORD,
    normalization.JOINER,
    normalization.GREEK_CAPITAL,
)
# Version 2 drops the combining dot that "İ" leaves in lower case, writes "σ" as "ς" at the end of a word, and expands
# "ŉ" to "'n".
_NEWLY_HANDLED_CHARACTERS = ("İ", "σ", normalization.COMBINING_DOT_ABOVE, normalization.AFRIKAANS_APOSTROPHE_N)


def differs_from_version_1(text: str, languages: Iterable[str | None], normalizer: str) -> bool:
    """Returns whether version 1 could normalise this text differently, or any other text with the same characters.

    Other texts matter because the model's hypotheses are normalised too, and may combine these characters in any way.
    The result errs towards True. `languages` are those of the utterances that the text comes from.
    """
    if normalization.TAGS_IN_UNSPACED_TEXT.search(text):
        return True
    if normalizer == "none":  # it only removes tags, so none of the rules below applies to it
        return False
    if normalizer == "basic" and normalization.WIDE_PUNCTUATION_BETWEEN_WORDS.search(text):
        return True

    alphabet = "".join(set(text))  # each character of the text once
    # In Turkic text, version 2 lowers "I" to the dotless "ı".
    if "I" in alphabet and ("ı" in alphabet or any(map(normalization.is_turkic, languages))):
        return True
    if normalizer == "basic":
        alphabet = alphabet.replace("’", "'")  # the one variant of the apostrophe that version 1 knew
    # Version 2 drops an apostrophe beside a character of an unspaced script.
    if "'" in alphabet and UNSPACED_CHARACTER.search(alphabet):
        return True
    if any(pattern.search(alphabet) for pattern in _NEWLY_HANDLED_PATTERNS):
        return True
    if any(character in alphabet for character in _NEWLY_HANDLED_CHARACTERS):
        return True
    return _is_case_folded_differently(alphabet, normalizer)


def _is_case_folded_differently(alphabet: str, normalizer: str) -> bool:
    """Returns whether folding the case of these characters, as version 2 does, differs from lowering it.

    For example, folding turns "ß" into "ss", and lowering, as in version 1, leaves it alone.
    """
    # The spaces keep neighbouring characters from being composed into one.
    letters = unicodedata.normalize("NFKC", " ".join(alphabet).lower())
    # NFKC can make new capitals: "℃" becomes "°C". In version 1, "basic" lowered those too, but "english" did not.
    version_1_letters = letters if normalizer == "english" else letters.lower()
    return letters.casefold() != version_1_letters
