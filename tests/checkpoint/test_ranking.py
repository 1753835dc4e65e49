import math
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from accel_asr.checkpoint.ranking import best_first, steps_to_prune, validations_without_gain
from accel_asr.checkpoint.state import State, Validation
from accel_asr.job import CheckpointSection
from tests.support import TOY_CODE, command, saved_steps, state, toy_job


def history(name, values):
    return [Validation(step=step, scores={name: value}) for step, value in enumerate(values, 1)]


def test_the_best_and_the_latest_survive_a_nan_and_a_resume(tmp_path):
    job = toy_job(tmp_path, {"train.epochs": 5, "checkpoint.keep_best": 2, "checkpoint.keep_last": 1})
    with mock.patch(
        "accel_asr.scoring.error_rates",
        side_effect=[{"wer": wer} for wer in (10.4, 10.2, 9.9, math.nan, 11.0, 9.8)],
    ):
        command("train", job, stop_at=27)
        command("resume", "--ckpt", "run", *TOY_CODE)
    assert saved_steps(tmp_path / "run") == [16, 24, 40]
    assert state(tmp_path / "run/average")["averaged"] == [16, 24]


def test_more_accuracy_is_better_and_ties_go_to_the_lower_loss():
    assert best_first(history("acc", [0.5, 0.9, None, 0.7]), "acc") == [2, 4, 1]
    tied = [Validation(step=step, scores={"wer": 0.0, "loss": loss}) for step, loss in [(1, 0.2), (2, 0.1), (3, 0.3)]]
    assert best_first(tied, "wer") == [2, 1, 3]


def test_an_equal_score_or_a_nan_is_no_gain():
    assert validations_without_gain(history("wer", [5.0, 6.0, 4.0, 4.0, None]), "wer") == 2


@given(st.lists(st.one_of(st.none(), st.floats(0, 100)), min_size=1, max_size=20), st.integers(1, 4), st.integers(0, 3))
def test_pruning_as_it_goes_keeps_the_overall_best_and_the_latest(wers, best, last):
    saved, settings = [], CheckpointSection(keep_best=best, keep_last=last, metric="wer")
    for step in range(1, len(wers) + 1):
        saved.append(step)
        for pruned in steps_to_prune(saved, State(step=step, history=history("wer", wers[:step])), settings):
            saved.remove(pruned)
    kept = sorted(wers[step - 1] for step in saved if wers[step - 1] is not None)
    assert kept[:best] == sorted(wer for wer in wers if wer is not None)[:best]
    assert saved[-max(last, 1) :] == list(range(1, len(wers) + 1))[-max(last, 1) :] and len(saved) <= best + max(
        last, 1
    )
