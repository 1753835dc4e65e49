"""Chooses the base's share in a blend, from the validation scores of a few blends. This is `base_weight = "auto"`.

The base is the model before the first step. The gain is how much better than the base the best blend validates.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from accel_asr.checkpoint import ranking
from accel_asr.checkpoint.state import Scores

# Each blend costs a validation. So every second tenth is tried, and then the tenths beside the chosen one.
_COARSE_TENTHS = (0, 2, 4, 6, 8)
_MAX_TENTHS = 9
_KEPT_GAIN = 0.9
# A tiny set can tell no blend from another. So a blend that is not significantly worse than the best must still keep
# this share of the gain, or have at most this many times the best blend's error rate.
_MIN_KEPT_GAIN = 0.5
_MAX_ERROR_RATIO = 1.1
_STANDARD_ERRORS = 1.96  # a smaller difference is not significant at the usual 5% level


@dataclass(frozen=True)
class Trial:
    """How one blend validated."""

    weight: float
    scores: Sequence[Scores]  # on each validation set
    errors: Sequence[int] = ()  # of each utterance in the first set, if the metric is an error rate


@dataclass(frozen=True)
class BlendChooser:
    """Applies the rule for one validation set, or that for several.

    `base_scores` are the base's on the first set. They are None if the base cannot transcribe, so that it has nothing
    to forget. The blend that validates best is then taken, as it is with several sets.
    """

    metric: str
    base_scores: Scores | None

    def search(self, validate: Callable[[float], Trial]) -> Trial:
        """Validates blends of several weights, and returns the chosen one."""
        trials: dict[int, Trial] = {}
        for tenths in _COARSE_TENTHS:
            trials[tenths] = validate(tenths / 10)
            if self._is_hopeless(trials[tenths], list(trials.values())):
                break
        chosen = self.choose(list(trials.values()))
        chosen_tenths = round(chosen.weight * 10)
        for tenths in (chosen_tenths + 1,) if self._trades_gain(chosen) else (chosen_tenths - 1, chosen_tenths + 1):
            if 0 < tenths <= _MAX_TENTHS:
                trials[tenths] = validate(tenths / 10)
        return self.choose(list(trials.values()))

    def choose(self, trials: Sequence[Trial]) -> Trial:
        best = self._find_best(trials)
        if not self._trades_gain(best):
            return best
        acceptable = [trial for trial in trials if self._is_acceptable(trial, best)]
        return max(acceptable, key=lambda trial: trial.weight, default=best)

    def _trades_gain(self, trial: Trial) -> bool:
        """Returns whether some gain is given up for more of the base, since no other set shows what is forgotten."""
        return len(trial.scores) == 1 and self.base_scores is not None

    def _find_best(self, trials: Sequence[Trial]) -> Trial:
        """Returns the blend with the best mean score over the sets. The loss decides a tie."""
        # A set whose references have no words has no error rate under any blend.
        sets = [number for number, scores in enumerate(trials[0].scores) if ranking.has_score(scores, self.metric)]

        def total_costs(trial: Trial) -> list[float]:
            return [sum(ranking.cost(trial.scores[number], name) for number in sets) for name in (self.metric, "loss")]

        return min(trials, key=total_costs)

    def _keeps_gain(self, trial: Trial, best: Trial, share: float) -> bool:
        assert self.base_scores is not None
        base_cost = ranking.cost(self.base_scores, self.metric)
        gain = base_cost - ranking.cost(best.scores[0], self.metric)
        return 0 < share * gain <= base_cost - ranking.cost(trial.scores[0], self.metric) < math.inf

    def _is_acceptable(self, trial: Trial, best: Trial) -> bool:
        assert self.base_scores is not None
        # A run that has gained must not end with a model that validates no better than its base.
        if not ranking.is_better(trial.scores[0], self.base_scores, self.metric):
            return False
        if self._keeps_gain(trial, best, _KEPT_GAIN):
            return True
        return is_within_chance(trial.errors, best.errors) and self._loses_little(trial, best)

    def _loses_little(self, trial: Trial, best: Trial) -> bool:
        error_rate, best_error_rate = (ranking.cost(blend.scores[0], self.metric) for blend in (trial, best))
        return self._keeps_gain(trial, best, _MIN_KEPT_GAIN) or error_rate <= _MAX_ERROR_RATIO * best_error_rate

    def _is_hopeless(self, trial: Trial, trials: Sequence[Trial]) -> bool:
        """Returns whether this blend is so poor that no larger share of the base is worth a validation."""
        best = self._find_best(trials)
        if trial is best or not self._trades_gain(trial):
            return False
        return not (self._keeps_gain(trial, best, _MIN_KEPT_GAIN) or is_within_chance(trial.errors, best.errors))


def is_within_chance(errors: Sequence[int], best_errors: Sequence[int]) -> bool:
    """Returns whether a set is too small to tell that one model is worse than another, by a paired test.

    Each argument has a model's number of errors in each utterance. Without those, the answer is no.
    """
    if not errors or len(errors) != len(best_errors):
        return False
    differences = [count - best_count for count, best_count in zip(errors, best_errors, strict=True)]
    if len(differences) == 1:
        return True
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return statistics.fmean(differences) <= _STANDARD_ERRORS * standard_error
