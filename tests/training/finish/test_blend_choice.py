"""The rules of `base_weight = "auto"`, on made-up validation scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.training.finish.blend_choice import BlendChooser, Trial, is_within_chance


def search(base, *curves, errors=None, metric="wer"):
    """Each curve has a set's score at the weights 0 to 0.9. Returns the chosen weight, and those that were tried."""
    tried = []

    def validate(weight):
        tried.append(weight)
        tenths = round(10 * weight)
        scores = [{"loss": 1.0, metric: curve[tenths]} for curve in curves]
        return Trial(weight, scores, errors[tenths] if errors else ())

    chosen = BlendChooser(metric, None if base is None else {"loss": 2.0, metric: base}).search(validate)
    return chosen.weight, tried


def test_one_set_gives_the_largest_share_that_keeps_nine_tenths_of_the_gain():
    curve = [20, 19.5, 20, 21, 22, 25, 31, 35, 37, 39]
    assert search(40, curve) == (0.4, [0, 0.2, 0.4, 0.6, 0.5])
    assert search(39, curve)[0] == 0.3
    assert search(0.5, [1 - score / 100 for score in curve], metric="acc")[0] == 0.4


def test_a_set_that_is_too_small_to_tell_gives_more_but_never_a_model_that_is_no_better_than_the_base():
    extra_errors = [0, 0, 1, 1, 1, 2, 2, 2, 3, 3]
    errors = [[1] * extra + [0] * (50 - extra) for extra in extra_errors]
    curve = [6.1 + 0.1 * extra for extra in extra_errors]
    assert search(6.35, curve)[0] == 0.1
    assert search(6.35, curve, errors=errors)[0] == 0.7
    assert search(6.35, curve, errors=[100 * counts for counts in errors])[0] == 0.1


def test_a_set_of_one_utterance_does_not_give_most_of_a_large_gain_away():
    errors = [1, 1, 1, 2, 2, 3, 4, 4, 4, 5]
    curve = [100 * count / 14 for count in errors]
    assert search(curve[8], curve, errors=[[count] for count in errors])[0] == 0.4


def test_several_sets_give_the_best_mean_and_a_set_without_words_counts_for_nothing():
    own = [20, 20, 20.5, 21, 22, 24, 27, 31, 35, 39]
    other = [12, 11, 9.5, 8, 7.5, 7, 7, 7, 7, 7]
    assert search(40, own, other)[0] == search(40, own, other, [None] * 10)[0] == 0.3


def test_a_base_that_cannot_transcribe_costs_no_gain():
    assert search(None, [5, 5, 5, 6, 7, 8, 20, 50, 90, 99])[0] == 0


@given(st.lists(st.floats(0, 100), min_size=10, max_size=10), st.floats(0, 100))
def test_the_choice_keeps_the_gain_of_every_tried_blend_and_takes_few_validations(curve, base):
    weight, tried = search(base, curve)
    best = min(curve[round(10 * tried_weight)] for tried_weight in tried)
    assert curve[round(10 * weight)] <= best + max(base - best, 0) / 10 + 1e-9
    assert len(tried) == len(set(tried)) <= 6


def test_equal_models_are_told_apart_in_about_one_set_of_forty():
    random = np.random.default_rng(0)
    verdicts = [is_within_chance(*random.poisson(1.5, (2, 200)).tolist()) for _ in range(1000)]
    assert np.mean(verdicts) == pytest.approx(0.975, abs=0.012)
