"""Computes the word, character and mixed error rates (WER, CER and MER) of normalised text.

CER counts spaces as characters, as jiwer does. MER counts characters in the scripts that put no spaces between words,
and words in all others, which suits speech that switches between Mandarin and English.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from rapidfuzz.distance import Levenshtein

from accel_asr.scoring.normalization import normalize_pair
from accel_asr.scoring.unspaced import split_mixed_units

# The version of the scoring, which checkpoints record. Raise it with any change that can give the same weights another
# error rate, and add that change to `training/resume/scoring_changes.py`.
VERSION = 2

# For each rate, the function that splits a text into the units that the rate counts. For CER that is `str`, which
# changes nothing, since a string is already a sequence of characters.
UNITS: dict[str, Callable[[str], Sequence[str]]] = {"wer": str.split, "cer": str, "mer": split_mixed_units}
RATES = tuple(UNITS)


def errors_of(
    reference: str, hypothesis: str, normalizer: str, language: str | None = None
) -> dict[str, tuple[int, int]]:
    """Normalises the two texts, and returns for each rate the number of errors and the length of the reference.

    For "a b" against "a c" that is {"wer": (1, 2), "cer": (1, 3), "mer": (1, 2)}.
    """
    reference, hypothesis = normalize_pair(reference, hypothesis, normalizer, language)
    counts = {}
    for rate, split_units in UNITS.items():
        reference_units = split_units(reference)
        errors = Levenshtein.distance(reference_units, split_units(hypothesis))
        counts[rate] = (errors, len(reference_units))
    return counts


def error_rates(
    pairs: Iterable[tuple[str, str]], normalizer: str, languages: Iterable[str | None] = ()
) -> dict[str, float | None]:
    """Returns each rate in percent over all the (reference, hypothesis) pairs, or None if no reference has a word.

    `languages` gives the language of each pair in turn. Pairs beyond its end have none.
    """
    total_errors = Counter[str]()
    total_lengths = Counter[str]()
    remaining_languages = iter(languages)
    for reference, hypothesis in pairs:
        language = next(remaining_languages, None)
        for rate, (errors, length) in errors_of(reference, hypothesis, normalizer, language).items():
            total_errors[rate] += errors
            total_lengths[rate] += length
    return {rate: 100 * total_errors[rate] / total_lengths[rate] if total_lengths[rate] else None for rate in RATES}
