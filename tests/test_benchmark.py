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
