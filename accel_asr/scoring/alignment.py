"""A hypothesis aligned with its reference, and what the alignments of a set add up to."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from rapidfuzz.distance import Levenshtein

from accel_asr import scoring

LENGTH_BOUNDS = (2, 5, 10, 20)  # seconds
_RESAMPLES = 1000

Kind = Literal["equal", "replace", "delete", "insert"]
Pair = tuple[Kind, str, str]  # with the reference's unit and the hypothesis's; one that is not there is empty


def align(reference: str, hypothesis: str, normalizer: str, language: str | None = None) -> list[Pair]:
    """By words, or by characters in a script without spaces."""
    ours, theirs = map(scoring.UNITS["mer"], scoring.normalize_pair(reference, hypothesis, normalizer, language))
    return [
        (block.tag, *pair)  # type: ignore[misc]
        for block in Levenshtein.opcodes(ours, theirs)
        for pair in itertools.zip_longest(
            ours[block.src_start : block.src_end], theirs[block.dest_start : block.dest_end], fillvalue=""
        )
    ]


@dataclass(frozen=True)
class Scored:
    reference: str
    hypothesis: str
    speaker: str | None
    seconds: float
    language: str | None = None


def details(rows: Sequence[Scored], normalizer: str) -> dict[str, Any]:
    """The kinds of error, an interval for each rate, and the rates by speaker and by length."""
    texts = [(row.reference, row.hypothesis, normalizer, row.language) for row in rows]
    kinds = Counter(kind for arguments in texts for kind, *_ in align(*arguments))
    # (utterances, rates, 2): the errors, and the reference's length
    counts = np.array([list(scoring.errors_of(*arguments).values()) for arguments in texts])
    by_speaker, by_length = defaultdict[str, list[int]](list), defaultdict[int, list[int]](list)
    for number, one in enumerate(rows):
        by_speaker[one.speaker or ""].append(number)
        by_length[int(np.searchsorted(LENGTH_BOUNDS, one.seconds, "right"))].append(number)
    names = list(_length_names())
    return {
        "substitutions": kinds["replace"],
        "deletions": kinds["delete"],
        "insertions": kinds["insert"],
        "words": kinds.total() - kinds["insert"],
        **{f"{rate}_interval": one for rate, one in zip(scoring.RATES, _intervals(counts), strict=True)},
        "by_speaker": {
            name: _group(counts[by_speaker[name]]) for name in sorted(by_speaker) if set(by_speaker) != {""}
        },
        "by_length": {names[place]: _group(counts[by_length[place]]) for place in sorted(by_length)},
    }


def _length_names() -> Iterator[str]:
    yield f"under {LENGTH_BOUNDS[0]} s"
    yield from (f"{low} to {high} s" for low, high in itertools.pairwise(LENGTH_BOUNDS))
    yield f"{LENGTH_BOUNDS[-1]} s or more"


def _rates(counts: np.ndarray) -> np.ndarray | None:
    """None if no reference has a word."""
    errors, lengths = counts.sum(0).T
    return 100 * errors / lengths if lengths.all() else None


def _group(counts: np.ndarray) -> dict[str, Any]:
    if (rates := _rates(counts)) is None:
        return {"utterances": len(counts), **dict.fromkeys(scoring.RATES)}
    return {"utterances": len(counts), **dict(zip(scoring.RATES, rates.round(4).tolist(), strict=True))}


def _intervals(counts: np.ndarray) -> list[list[float] | None]:
    """95%, by drawing the utterances anew. The seed is fixed, so the same transcripts give the same interval."""
    random = np.random.default_rng(0)
    draws = (_rates(counts[random.integers(len(counts), size=len(counts))]) for _ in range(_RESAMPLES))
    drawn = [rates for rates in draws if rates is not None]
    if not drawn:
        return [None for _ in scoring.RATES]
    return np.percentile(drawn, [2.5, 97.5], axis=0).T.round(4).tolist()
