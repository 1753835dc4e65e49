"""Trackers show each step once when a resumed run logs some steps again."""

import json
import shutil
from pathlib import Path

import pytest
from accelerate import PartialState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from accel_asr.reporting.trackers import TrackerConfig, Trackers
from accel_asr.run_dir.layout import RunDir
from tests.reporting.test_trackers import records
from tests.support import checkpoints, command, events, write_job


def test_wandb_keeps_the_steps_that_a_resume_logs_again(tmp_path, monkeypatch):
    import wandb

    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    PartialState()  # Accelerate's trackers need it
    logged = []
    for checkpoint, losses in ((0, {10: 1.0, 20: 2.0, 30: 3.0}), (10, {20: 2.5, 30: 3.5, 40: 4.5})):
        trackers = Trackers(RunDir(tmp_path), TrackerConfig(["wandb"], checkpoint, {}), pytest.fail)
        for step, loss in losses.items():
            trackers.log("train", step, {"loss": loss})
        log = Path(wandb.run.settings.sync_file)
        trackers.close()
        wandb.teardown()
        logged += records(log)
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in logged]
    rows = [row for row in rows if row]
    numbers = [row["_step"] for row in rows]
    assert numbers == sorted(set(numbers)), "W&B drops a row whose number it has passed"
    assert {row["step"]: row["train/loss"] for row in rows} == {10: 1.0, 20: 2.5, 30: 3.5, 40: 4.5}
    assert {record.metric.step_metric for record in logged if record.metric.glob_name == "*"} == {"step"}
    assert len({record.run.run_id for record in logged if record.HasField("run")}) == 1


@pytest.mark.parametrize("kept", [0, 1])
def test_tensorboard_shows_each_step_once_with_the_resumed_values(tmp_path, kept):
    settings = {"log.trackers": ["tensorboard"], "train.epochs": 2, "train.valid_at_start": True}
    command("train", write_job(tmp_path, settings), stop_at=12)
    run = tmp_path / "run"
    for folder in checkpoints(run)[kept:]:  # as if it had been killed before these saves
        shutil.rmtree(folder)
    (run / "run.json").write_text(json.dumps({**json.loads((run / "run.json").read_text()), "step": 0}))
    (first,) = (run / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # files are read by name, which has whole seconds
    command("resume", "--ckpt", "run", "--set", "optim.lr=0.01")
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for event in ("train", "valid"):
        shown = [(point.step, point.value) for point in board.Scalars(f"{event}/loss")]
        assert shown == [(line["step"], pytest.approx(line["loss"])) for line in events(run, event)]
