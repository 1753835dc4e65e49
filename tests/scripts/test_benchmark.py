import json
import os
from unittest import mock

import pytest

from scripts import benchmark


@pytest.mark.matrix
def test_both_sides_train_the_same_model_on_the_same_clips_and_json_is_all_the_output(capfd):
    cases = {"whisper-trimmed": benchmark.Case("micro", 3, 7, 1.0, "trimmed")}
    with mock.patch.multiple(benchmark, ON_A_CPU=cases, ON_A_GPU=cases), mock.patch.dict(os.environ):
        del os.environ["ACCELERATE_USE_CPU"]
        benchmark.main(as_json=True)
    (row,) = json.loads(capfd.readouterr().out)
    assert row["case"] == "whisper-trimmed" and row["less_work_by_design"]
    assert row["parameters"] == row["peer_parameters"] and 0 < row["padding"] < row["peer_padding"] < 1
    assert row["ratio"] == row["ours"] / row["peer"] > 1


def test_on_a_gpu_the_default_settings_come_first_and_a_small_card_gets_smaller_batches():
    cases = list(benchmark.ON_A_GPU.values())
    assert [case.compile == "auto" for case in cases] == [True] * 4 + [False] * 5
    assert [case.within(80) for case in cases] == cases
    assert [case.within(15).batch for case in cases[:4]] == [250, 500, 8, 8]
