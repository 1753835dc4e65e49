import json
import struct
from unittest import mock

import pytest
from accelerate import tracking
from wandb.proto.wandb_internal_pb2 import Record

from tests.launching import DIRECTLY, Process
from tests.support import command, losses, status, write_job

TOKEN = "f00d" * 10


def records(path):
    """wandb's log is LevelDB's: blocks of 32 KiB, in which each piece has a checksum, a size and a kind."""
    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_an_offline_wandb_run_draws_one_curve_across_a_resume_and_holds_no_token(tmp_path):
    job = write_job(tmp_path, {"log.trackers": ["wandb"], "train.epochs": 2, "train.max_hours": 1e-9})
    environment = {
        "WANDB_MODE": "offline",
        "WANDB_API_KEY": TOKEN,
        "WANDB_ERROR_REPORTING": "false",
        "HOME": str(tmp_path),
    }
    for words, code in ((["train", job], 75), (["resume", "--ckpt", "run", "--set", "train.max_hours=1"], 0)):
        with Process([*DIRECTLY, *words], tmp_path, environment) as process:
            assert process.wait() == code, process.text
    logs = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    logged = [record for path in logs for record in records(path)]
    assert len(logs) == 2 and len({record.run.run_id for record in logged if record.HasField("run")}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in logged
    ]
    assert [(row["_step"], row["train/loss"]) for row in rows if "train/loss" in row] == list(
        enumerate(losses(tmp_path / "run"), 1)
    )
    assert [row["_step"] for row in rows if "valid/wer" in row] == [8, 16]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize("when", ["__init__", "start", "log", "finish"])
def test_a_failing_tracker_stops_nothing_and_its_message_gives_no_token_away(tmp_path, monkeypatch, when):
    monkeypatch.setenv("SOME_API_KEY", TOKEN)
    with mock.patch.object(tracking.TensorBoardTracker, when, side_effect=OSError(f"bad key {TOKEN}")):
        error = command("train", write_job(tmp_path, {"log.trackers": ["tensorboard"], "train.epochs": 1})).err
    assert error.count("tracker failed") == 1 and status(tmp_path / "run") == "finished"
    assert "bad key $SOME_API_KEY" in (tmp_path / "run/train.log").read_text()
