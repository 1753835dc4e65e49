"""Which validations are best, which checkpoints stay, and when patience runs out."""

import math
from collections.abc import Iterable, Sequence

from accel_asr.checkpoint.state import Scores, State, Validation
from accel_asr.job import CheckpointSection
from accel_asr.scoring.rates import RATES


def _cost(scores: Scores, metric: str) -> float:
    value = scores.get(metric)
    if value is None or not math.isfinite(value):
        return math.inf
    return -value if metric.endswith("acc") else value


def _rank(scores: Scores, metric: str) -> tuple[float, float]:
    """Error rates tie often on a small set, so the loss decides next."""
    return _cost(scores, metric), _cost(scores, "loss")


def has_score(scores: Scores, metric: str) -> bool:
    return _cost(scores, metric) < math.inf


def has_no_rates(scores: Scores) -> bool:
    """True for the scores of a set with no reference word."""
    return all(rate in scores and scores[rate] is None for rate in RATES)


def is_better(scores: Scores, others: Scores, metric: str) -> bool:
    return _rank(scores, metric) < _rank(others, metric)


def best_first(validations: Iterable[Validation], metric: str) -> list[int]:
    """The steps that have the score. Of equal ones, the latest comes first."""
    scored = [one for one in validations if has_score(one.scores, metric)]
    scored.sort(key=lambda one: (_rank(one.scores, metric), -one.step))
    return [one.step for one in scored]


def validations_without_gain(history: Sequence[Validation], metric: str) -> int:
    """An equal score is no gain. A validation that lacks the score for want of reference words does not count."""
    best, count = math.inf, 0
    for validation in history:
        if has_no_rates(validation.scores) and not has_score(validation.scores, metric):
            continue
        cost = _cost(validation.scores, metric)
        best, count = (cost, 0) if cost < best else (best, count + 1)
    return count


def is_out_of_patience(history: Sequence[Validation], metric: str, patience: int) -> bool:
    return 0 < patience <= validations_without_gain(history, metric)


def steps_to_prune(saved: Sequence[int], state: State, settings: CheckpointSection) -> list[int]:
    """Of the `saved` steps, in rising order, those that are neither among the best nor the latest."""
    # Amid non-finite steps the weights may be ruined, and must not push out the last sound ones.
    if settings.keep_best == 0 or state.skipped_in_a_row:
        return []
    steps = [step for step in saved if state.ranked_after < step <= state.step]
    best = best_first((one for one in state.history if one.step in steps), settings.metric)
    kept = {*best[: settings.keep_best], *steps[-max(settings.keep_last, 1) :]}
    return [step for step in steps if step not in kept]
