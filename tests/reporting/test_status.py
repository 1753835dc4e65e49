import json
import signal
import subprocess
import sys

from tests.launching import DIRECTLY, ENVIRONMENT, Process
from tests.support import checkpoints, command, events, refused, snapshot, state, write_job


def status_of(run="run"):
    return json.loads(command("status", run, "--json").out)


def test_a_finished_run_has_its_curves_its_checkpoints_and_its_next_command(finished):
    before, fields = snapshot(finished), status_of("job.toml")
    assert (fields["status"], fields["step"], fields["steps"], fields["epoch"]) == ("finished", 24, 24, 3)
    assert [(info["step"], info["scores"]) for info in fields["checkpoints"]] == [
        (state(path)["step"], state(path)["scores"]) for path in checkpoints(finished)
    ]
    assert fields["checkpoints"][0]["bytes"] == sum(file.stat().st_size for file in checkpoints(finished)[0].iterdir())
    assert (
        fields["best"]["step"] == min(events(finished, "valid"), key=lambda line: (line["wer"], line["loss"]))["step"]
    )
    assert fields["average"]["averaged"] == [8, 16, 24] and fields["test"] == events(finished, "test")
    shown = command("status", finished).out
    assert "Finished at step 24 of 24" in shown and "step-00000016" in shown and "accel-asr transcribe" in shown
    assert sum("\u2800" < character <= "\u28ff" for character in shown) > 60 and snapshot(finished) == before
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
        assert {fields["status"] for fields in seen} == {"running"} and seen[0]["next"].endswith("run/STOP")
        assert not any("damage" in checkpoint for fields in seen for checkpoint in fields["checkpoints"])
        process.popen.send_signal(signal.SIGKILL)
        process.wait()
    fields = status_of()
    assert (fields["status"], fields["next"]) == ("stopped", f"accel-asr resume --ckpt {tmp_path}/run")
    command(*fields["next"].split()[1:], "--set", "optim.lr=1e39", expect=1)
    assert "Failed at step" in command("status", "run").out and "in a row" in status_of()["reason"]
