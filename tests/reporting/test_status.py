import json
import signal
import subprocess
import sys

import pytest

from accel_asr.reporting.advice import find_advice
from tests.launching import DIRECTLY, ENVIRONMENT, Process
from tests.support import checkpoints, command, events, refused, snapshot, state, write_job


def status_of(run="run"):
    return json.loads(command("status", run, "--json").out)


def test_a_finished_run_has_its_curves_its_checkpoints_and_its_next_command(finished):
    before, found = snapshot(finished), status_of("job.toml")
    assert (found["status"], found["step"], found["steps"], found["epoch"]) == ("finished", 24, 24, 3)
    assert [(one["step"], one["scores"]) for one in found["checkpoints"]] == [
        (state(path)["step"], state(path)["scores"]) for path in checkpoints(finished)
    ]
    assert found["checkpoints"][0]["bytes"] == sum(one.stat().st_size for one in checkpoints(finished)[0].iterdir())
    assert found["best"]["step"] == min(events(finished, "valid"), key=lambda one: (one["wer"], one["loss"]))["step"]
    assert found["average"]["averaged"] == [8, 16, 24] and found["test"] == events(finished, "test")
    shown = command("status", finished).out
    assert "Finished at step 24 of 24" in shown and "step-00000016" in shown and "accel-asr transcribe" in shown
    assert sum("\u2800" < one <= "\u28ff" for one in shown) > 60 and snapshot(finished) == before
    assert "does not exist" in refused("status", "gone") and "Give a run's folder" in refused("status", "train")


def test_it_reads_a_damaged_run_and_imports_no_torch(finished):
    (checkpoints(finished)[0] / "state.json").write_text("{")
    with (finished / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n[1]\n{"event": "train", "st')
    for arguments in (["status", finished], ["report", finished]):
        words = [sys.executable, "-X", "importtime", "-m", "accel_asr", *arguments]
        result = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True)
        assert result.returncode == 0 and "pydantic" in result.stderr and " torch\n" not in result.stderr, result.stderr
    assert "damage" in status_of()["checkpoints"][0] and "damaged" in command("status", "run").out


def test_a_live_run_is_running_and_a_killed_or_a_failed_one_says_how_to_go_on(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 10_000, "checkpoint.keep_best": 1, "checkpoint.every": 1})
    with Process([*DIRECTLY, "train", job], tmp_path) as process:
        process.until_training(tmp_path / "run")
        seen = [status_of() for _ in range(40)]  # while it saves and prunes
        assert {one["status"] for one in seen} == {"running"} and seen[0]["next"].endswith("run/STOP")
        assert not any("damage" in checkpoint for one in seen for checkpoint in one["checkpoints"])
        process.popen.send_signal(signal.SIGKILL)
        process.wait()
    found = status_of()
    assert (found["status"], found["next"]) == ("stopped", f"accel-asr resume --ckpt {tmp_path}/run")
    command(*found["next"].split()[1:], "--set", "optim.lr=1e39", expect=1)
    assert "Failed at step" in command("status", "run").out and "in a row" in status_of()["reason"]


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
    assert "only blanks" in status_of()["advice"][0]
