"""Measures the signs of a wrong transcript in one row. The reference is the row's transcript.

A high error rate is one sign, but hard audio has that too. The others tell the two apart. On hard audio the model is
unsure, its errors are scattered, and it finds the reference nearly as likely as its own text.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from accel_asr.inference.auditing.comparison import Comparison
from accel_asr.inference.auditing.evidence import Evidence
from accel_asr.inference.matching.words import Match, agreement, count_letters
from accel_asr.models.transcript import Transcript, Word

_MIN_CONFIDENCE = 1e-300  # keeps a logarithm finite
_LETTER_SECONDS = 0.06  # the pace of fairly fast speech
_FORGIVEN_PER_LETTER = 0.5  # each letter that agrees shortens a run of other letters by this much
_SMOOTHING_LETTERS = 3
_MAX_COUNTED_LETTERS = 100  # beyond this, a text's length no longer excuses a run of surplus letters


class TextSigns(NamedTuple):
    """What the two texts show. Sizes are logarithms, so that no single sign can outweigh all others."""

    disagreement: float  # the share of the letters that differ
    extra: float  # the longest run of letters that only the reference has
    missing: float  # the longest run that only the hypothesis has
    length_ratio: float  # of the longer text to the shorter
    length: float  # of the longer text. A long one has long runs by chance.


class ModelSigns(NamedTuple):
    """What the model's scores and times show. Each is a logarithm."""

    doubt: float  # how unsure the model is of its own text, for each letter
    rejection: float  # how much less likely it finds the reference than its own text, for each letter
    crowding: float  # how much time the reference's words lack, where the model must fit them in
    surely_missing: float  # like `TextSigns.missing`, with each letter weighted by the model's confidence in it
    surely_different: float  # the longest run of letters that differ in any way, weighted likewise


def measure_signs(evidence: Evidence) -> dict[str, float]:
    """Returns the signs by name. Those of the model are there only if it has scored both texts."""
    comparison, _, aligned = evidence
    signs = _measure_text_signs(comparison)._asdict()
    if aligned is not None and aligned.words and comparison.heard.words:
        signs |= _measure_model_signs(comparison, aligned)._asdict()
    return signs


def _measure_text_signs(comparison: Comparison) -> TextSigns:
    matches = comparison.matches
    surpluses = _count_surplus_letters(comparison)
    shorter, longer = sorted(comparison.letter_counts)
    return TextSigns(
        disagreement=1 - agreement(matches),
        extra=_log_longest_run(surpluses, matches),
        missing=_log_longest_run([-surplus for surplus in surpluses], matches),
        length_ratio=math.log((longer + _SMOOTHING_LETTERS) / (shorter + _SMOOTHING_LETTERS)),
        length=math.log(min(max(longer, 1), _MAX_COUNTED_LETTERS)),
    )


def _measure_model_signs(comparison: Comparison, aligned: Transcript) -> ModelSigns:
    heard = comparison.heard.words
    matches = comparison.matches
    surely_missing = []
    surely_different = []
    for match, surplus in zip(matches, _count_surplus_letters(comparison), strict=True):
        confidence = statistics.fmean([heard[word].confidence or 0.0 for word in match.heard] or [0.0])
        surely_missing.append(-surplus * confidence if surplus < 0 else -surplus)
        surely_different.append(match.other_letters * confidence)
    _, heard_letters = comparison.letter_counts
    own_cost = _cost(heard)
    # The added constants are about the least that matters.
    return ModelSigns(
        doubt=math.log(0.05 + own_cost / max(heard_letters, 1)),
        rejection=math.log(0.1 + max(_cost(aligned.words) - own_cost, 0) / max(*comparison.letter_counts, 1)),
        crowding=math.log1p(max(_lacking_letters(aligned.words) - _lacking_letters(heard), 0)),
        surely_missing=_log_longest_run(surely_missing, matches),
        surely_different=_log_longest_run(surely_different, matches),
    )


def _count_surplus_letters(comparison: Comparison) -> list[float]:
    """Returns, for each match, how many more letters the reference has than the hypothesis."""
    reference = comparison.reference
    heard = comparison.heard.spelled
    return [
        reference.count_letters(match.text) - heard.count_letters(match.heard) if match.other_letters else 0
        for match in comparison.matches
    ]


def _log_longest_run(letters: Sequence[float], matches: Sequence[Match]) -> float:
    """`letters` has a count for each match. The letters that agree shorten a run."""
    counts = zip(letters, matches, strict=True)
    return math.log1p(_largest_run(count - _FORGIVEN_PER_LETTER * match.equal_letters for count, match in counts))


def _cost(words: Sequence[Word]) -> float:
    """Returns the negative log-probability of the words."""
    return sum(-math.log(max(word.confidence, _MIN_CONFIDENCE)) for word in words if word.confidence is not None)


def _lacking_letters(words: Sequence[Word]) -> float:
    """Returns how many letters do not fit their time, in the most crowded run of words."""
    # Many models mark only where a word starts, so a word is given the time up to the next one's start.
    ends = [*(word.start for word in words[1:]), *(word.end for word in words[-1:])]
    return _largest_run(
        count_letters("".join(filter(str.isalpha, word.word))) - (end - word.start) / _LETTER_SECONDS
        for word, end in zip(words, ends, strict=True)
    )


def _largest_run(values: Iterable[float]) -> float:
    """Returns the largest sum of neighbouring values, or 0 if none is positive."""
    largest = 0.0
    ending_here = 0.0
    for value in values:
        ending_here = max(ending_here + value, 0.0)
        largest = max(largest, ending_here)
    return largest
