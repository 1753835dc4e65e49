import json

import pytest

from accel_asr.reporting.advice import find_advice
from tests.support import command, write_job


@pytest.mark.parametrize(
    ("fault", "train", "valid"),
    [
        ("data", {"data_wait": 0.6}, {}),
        ("padding", {"padding": 0.8}, {}),
        ("skips", {"skipped_steps": 9}, {}),
        ("blanks", {}, {"empty": 1.0}),
    ],
)
def test_advice_comes_only_when_a_fault_lasts(fault, train, valid):
    healthy = {"data_wait": 0.1, "padding": 0.1, "skipped_steps": 0, "empty": 0.0}

    def metrics_lines(faulty_fields, is_faulty_by_line):
        return [
            {**healthy, "step": 50 * number, **(faulty_fields if is_faulty else {})}
            for number, is_faulty in enumerate(is_faulty_by_line, 1)
        ]

    def problems(*is_faulty_by_line):
        advice = find_advice(metrics_lines(train, is_faulty_by_line), metrics_lines(valid, is_faulty_by_line))
        return [problem for problem, _ in advice]

    assert problems(True, True, True) == [fault]
    assert problems(True, True) == problems(True, False, False) == []


def test_a_run_that_writes_only_blanks_is_told_so_once(tmp_path):
    job = write_job(tmp_path, {"optim.lr": 1e-6, "train.valid_every": 2})
    assert command("train", job, stop_at=12).out.count("Advice: The model writes only blanks") == 1
    assert "only blanks" in json.loads(command("status", "run", "--json").out)["advice"][0]
