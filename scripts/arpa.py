"""Builds a small n-gram model from sentences, so that tests and measurements need no `lmplz`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

Ngram = tuple[str, ...]

_DISCOUNT = 0.75
_NEVER = -99.0  # ARPA's log-probability of <s>, which is never predicted


def write_arpa(sentences: Iterable[str], path: Path, order: int = 3) -> Path:
    """Writes a model with interpolated absolute discounting as an ARPA file, and returns its path."""
    counts = Counter[Ngram]()
    for sentence in sentences:
        words = ("<s>", *sentence.split(), "</s>")
        for end in range(2, len(words) + 1):
            counts.update(words[end - length : end] for length in range(1, min(order, end) + 1))
    counts_after = defaultdict[Ngram, list[int]](list)
    for ngram, count in counts.items():
        counts_after[ngram[:-1]].append(count)
    totals = {context: sum(after) for context, after in counts_after.items()}
    backoffs = {context: _DISCOUNT * len(after) / totals[context] for context, after in counts_after.items()}

    probabilities: dict[Ngram, float] = {(): 1 / (len(counts_after[()]) + 1)}  # uniform over the words and <unk>
    for ngram in sorted([("<unk>",), *counts], key=len):
        discounted = max(counts[ngram] - _DISCOUNT, 0) / totals[ngram[:-1]]
        probabilities[ngram] = discounted + backoffs[ngram[:-1]] * probabilities[ngram[1:]]
    log_probs = {("<s>",): _NEVER} | {ngram: math.log10(value) for ngram, value in probabilities.items() if ngram}

    header = ["\\data\\"]
    body = []
    for length in range(1, order + 1):
        ngrams = [ngram for ngram in log_probs if len(ngram) == length]
        header.append(f"ngram {length}={len(ngrams)}")
        body += ["", f"\\{length}-grams:"]
        for ngram in ngrams:
            backoff = f"\t{math.log10(backoffs[ngram]):.6f}" if ngram in backoffs else ""
            body.append(f"{log_probs[ngram]:.6f}\t{' '.join(ngram)}{backoff}")
    path.write_text("\n".join([*header, *body, "", "\\end\\", ""]), encoding="utf-8")
    return path
