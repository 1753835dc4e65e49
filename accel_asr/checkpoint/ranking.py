"""Ranks validations by a metric, and so decides which checkpoints are kept and when training stops early.

Lower scores are better, except for metrics whose name ends in "acc".
"""

import math
from collections.abc import Iterable, Sequence

from accel_asr.checkpoint.state import Scores, State, Validation
from accel_asr.job import CheckpointSection
from accel_asr.scoring.rates import RATES


def cost(scores: Scores, metric: str) -> float:
    """Returns the score with a sign that makes lower better. A missing or non-finite score costs infinity."""
    value = scores.get(metric)
    if value is None or not math.isfinite(value):
        return math.inf
    return -value if metric.endswith("acc") else value


def _sort_key(scores: Scores, metric: str) -> tuple[float, float]:
    """Returns a key that sorts the best scores first. Error rates often tie on a small set, so the loss breaks ties."""
    return cost(scores, metric), cost(scores, "loss")


def has_score(scores: Scores, metric: str) -> bool:
    """Returns whether the scores hold a finite value for the metric."""
    return cost(scores, metric) < math.inf


def has_no_rates(scores: Scores) -> bool:
    """Returns whether WER, CER and MER are all present but None.

    They are None if the references have no words, or if they were dropped as the work of an outdated scoring version.
    """
    return all(rate in scores and scores[rate] is None for rate in RATES)


def is_better(scores: Scores, other_scores: Scores, metric: str) -> bool:
    """Returns whether `scores` are strictly better by the metric, or equal by it and better by the loss."""
    return _sort_key(scores, metric) < _sort_key(other_scores, metric)


def best_first(validations: Iterable[Validation], metric: str) -> list[int]:
    """Returns the steps of the validations that have the metric, best first. In a tie the later step comes first."""
    scored = [validation for validation in validations if has_score(validation.scores, metric)]
    scored.sort(key=lambda validation: (_sort_key(validation.scores, metric), -validation.step))
    return [validation.step for validation in scored]


def validations_without_gain(history: Sequence[Validation], metric: str) -> int:
    """Returns how many validations have passed since the metric last improved. An equal score is no improvement.

    If the metric is an error rate, a validation without any rates is not counted: it says nothing about the model.
    """
    best_cost = math.inf
    count = 0
    for validation in history:
        if has_no_rates(validation.scores) and not has_score(validation.scores, metric):
            continue
        new_cost = cost(validation.scores, metric)
        if new_cost < best_cost:
            best_cost = new_cost
            count = 0
        else:
            count += 1
    return count


def is_out_of_patience(history: Sequence[Validation], metric: str, patience: int) -> bool:
    """Returns whether the last `patience` validations brought no improvement. A patience of 0 never runs out."""
    return 0 < patience <= validations_without_gain(history, metric)


def steps_to_prune(saved_steps: Sequence[int], state: State, settings: CheckpointSection) -> list[int]:
    """Returns those of the ascending `saved_steps` whose checkpoints are among neither the best nor the latest.

    A resume restarts the ranking when later scores cannot be compared with earlier ones, as with new validation data.
    Checkpoints up to the step of that restart (`state.ranked_after`) are never pruned.
    """
    if settings.keep_best == 0:  # which means "keep all"
        return []
    # Nothing is pruned while steps are being skipped for a non-finite loss or gradient. The weights may be ruined, and
    # checkpoints of them must not push out the last good ones.
    if state.skipped_in_a_row:
        return []
    steps = [step for step in saved_steps if state.ranked_after < step <= state.step]
    ranked_steps = best_first((validation for validation in state.history if validation.step in steps), settings.metric)
    best_steps = ranked_steps[: settings.keep_best]
    latest_steps = steps[-max(settings.keep_last, 1) :]  # the newest is always kept, since a resume starts from it
    return [step for step in steps if step not in best_steps and step not in latest_steps]
