"""Breaks the errors of a scored set down by type, by speaker and by utterance length, with confidence intervals.

`counts` is always an array of shape (utterances, rates, 2), with the rates in the order of `RATES`: WER, CER and MER.
Its last axis holds the number of errors and the length of the reference.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accel_asr.scoring.alignment import align
from accel_asr.scoring.rates import RATES, errors_of

_LENGTH_BOUNDS_SECONDS = (2, 5, 10, 20)
_BOOTSTRAP_SAMPLES = 1000
_INTERVAL_PERCENTILES = (2.5, 97.5)
_DECIMALS = 4


@dataclass(frozen=True)
class ScoredUtterance:
    """An utterance's reference and hypothesis, with the fields that the breakdown groups by."""

    reference: str
    hypothesis: str
    speaker: str | None
    seconds: float
    language: str | None = None


def break_down_errors(rows: Sequence[ScoredUtterance], normalizer: str) -> dict[str, Any]:
    """Returns the count of each type of error, a 95% interval for each rate, and the rates by speaker and by length.

    The keys of the result are fields of `evaluate --json`.
    """
    operations = Counter[str]()
    counts_by_row = []
    for row in rows:
        alignment = align(row.reference, row.hypothesis, normalizer, row.language)
        operations.update(operation for operation, _, _ in alignment)
        counts_by_rate = errors_of(row.reference, row.hypothesis, normalizer, row.language)
        counts_by_row.append(list(counts_by_rate.values()))
    counts = np.array(counts_by_row)

    intervals = _bootstrap_intervals(counts)
    return {
        "substitutions": operations["replace"],
        "deletions": operations["delete"],
        "insertions": operations["insert"],
        "words": operations.total() - operations["insert"],  # the references' length, in the units of `align`
        **{f"{rate}_interval": interval for rate, interval in zip(RATES, intervals, strict=True)},
        "by_speaker": _summarize_by_speaker(rows, counts),
        "by_length": _summarize_by_length(rows, counts),
    }


def _summarize_by_speaker(rows: Sequence[ScoredUtterance], counts: np.ndarray) -> dict[str, dict[str, Any]]:
    """Returns a summary for each speaker. The result is empty if no row names a speaker."""
    if not any(row.speaker for row in rows):
        return {}
    rows_by_speaker = defaultdict[str, list[int]](list)
    for index, row in enumerate(rows):
        rows_by_speaker[row.speaker or ""].append(index)
    return {speaker: _summarize_group(counts[indices]) for speaker, indices in sorted(rows_by_speaker.items())}


def _summarize_by_length(rows: Sequence[ScoredUtterance], counts: np.ndarray) -> dict[str, dict[str, Any]]:
    """Returns a summary for each range of lengths that has a row, shortest first."""
    rows_by_bucket = defaultdict[int, list[int]](list)
    for index, row in enumerate(rows):
        rows_by_bucket[bisect.bisect_right(_LENGTH_BOUNDS_SECONDS, row.seconds)].append(index)
    labels = [
        f"under {_LENGTH_BOUNDS_SECONDS[0]} s",
        *(f"{low} to {high} s" for low, high in itertools.pairwise(_LENGTH_BOUNDS_SECONDS)),
        f"{_LENGTH_BOUNDS_SECONDS[-1]} s or more",
    ]
    return {labels[bucket]: _summarize_group(counts[indices]) for bucket, indices in sorted(rows_by_bucket.items())}


def _summarize_group(counts: np.ndarray) -> dict[str, Any]:
    """Returns the number of utterances and each error rate. The rates are None if no reference has a word."""
    rates = _compute_rates(counts)
    if rates is None:
        return {"utterances": len(counts), **dict.fromkeys(RATES)}
    return {"utterances": len(counts), **dict(zip(RATES, rates.round(_DECIMALS).tolist(), strict=True))}


def _compute_rates(counts: np.ndarray) -> np.ndarray | None:
    """Returns the error rates in percent, in the order of `RATES`, or None if no reference has a word."""
    errors, reference_lengths = counts.sum(0).T  # each has one total for each rate
    if not reference_lengths.all():
        return None
    return 100 * errors / reference_lengths


def _bootstrap_intervals(counts: np.ndarray) -> list[list[float] | None]:
    """Returns a 95% confidence interval for each rate, by resampling the utterances with replacement.

    The seed is fixed, so the same transcripts always give the same intervals.
    """
    generator = np.random.default_rng(0)
    sampled_rates = []
    for _ in range(_BOOTSTRAP_SAMPLES):
        indices = generator.integers(len(counts), size=len(counts))
        rates = _compute_rates(counts[indices])
        if rates is not None:  # a sample that drew only empty references has no rate
            sampled_rates.append(rates)
    if not sampled_rates:
        return [None for _ in RATES]
    # (samples, rates) becomes one [low, high] for each rate.
    return np.percentile(sampled_rates, _INTERVAL_PERCENTILES, axis=0).T.round(_DECIMALS).tolist()
