import os
import pty
import re
import subprocess

import numpy as np
import pytest
import soundfile
from rich.text import Text
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.launching import DIRECTLY, ENVIRONMENT
from tests.support import command, edit_rows, events, losses, write_job

FIELDS = {
    "start": {"world_size", "engine", "precision", "parameter_bytes", "versions", "data"},
    "train": {"epoch", "loss", "acc", "lr", "grad_norm", "audio_seconds_per_second", "padding", "data_wait"},
    "epoch": {"epoch", "utterances", "audio_seconds", "seconds"},
    "valid": {"set", "loss", "acc", "wer", "cer", "utterances"},
    "average": {"set", "loss", "acc", "wer", "cer", "utterances", "steps"},
    "test": {"set", "loss", "acc", "wer", "cer", "utterances"},
}


def test_each_event_has_its_fields(finished):
    assert {line["event"] for line in events(finished)} == set(FIELDS)
    for line in events(finished):
        assert FIELDS[line["event"]] | {"step"} <= {name for name, value in line.items() if value is not None}


def test_the_summary_says_what_the_run_will_do_and_the_structure_is_logged_once(tmp_path):
    job = write_job(tmp_path, {"model.freeze": "ctc", "data.max_seconds": 1.5})
    soundfile.write("train/0.wav", np.full((16_000, 2), 0.1), 8000)
    soundfile.write("train/1.wav", np.full((8000, 2), 0.1), 8000)
    edit_rows(tmp_path / "train.jsonl", lambda rows: rows[1].update(duration=0.5, confidence=0.9, start=0.1))
    printed = command("train", job, stop_at=2).out
    for wanted in (
        "21 utterances, 0.00 hours",
        "1 longer than data.max_seconds = 1.5: ",
        "train.jsonl:1: train/0.wav",
        "1 with several channels, which are mixed",
        '1 whose "duration" is not the file\'s',
        "only passes to the model's family: confidence, start",
        "ctc: 0 trainable, 153 frozen",
        "single, 1 rank",
        "cpu with 1 thread and",
        "fp32",
        "per checkpoint",
        "audio s/s  data wait",
        " left\n",
    ):
        assert wanted in printed
    assert "\x1b" not in printed and "ConformerBlock" not in printed
    command("train", job)
    assert (tmp_path / "run/train.log").read_text().count("Model structure") == 1


def test_tensorboard_shows_each_step_once_across_a_resume(tmp_path):
    job = write_job(tmp_path, {"log.trackers": ["tensorboard"]})
    command("train", job, stop_at=11)
    (tmp_path / "run/checkpoints/step-00000011").rename(tmp_path / "lost")
    # TensorBoard reads its files in the order of their names, which start with the time in seconds.
    (first,) = (tmp_path / "run/tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))
    command("train", job)
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [scalar.value for scalar in board.Scalars("train/loss")] == pytest.approx(losses(tmp_path / "run"))
    assert [scalar.step for scalar in board.Scalars("valid/wer")] == [8, 16, 24]


def test_users_text_cannot_drive_the_terminal(tmp_path):
    job = write_job(tmp_path)
    edit_rows(tmp_path / "train.jsonl", lambda rows: rows[0].update(source="\x1b[2J[red]gone.wav"))
    assert "\\x1b[2J[red]gone.wav does not exist" in command("train", job, stop_at=1).out
    assert "\\x1b[2J[red]gone.wav does not exist" in command("check", job, expect=2).out


def test_a_terminal_gets_a_live_display(tmp_path):
    job = write_job(tmp_path, {"data.valid": {"[/bold]": "valid.jsonl"}})
    edit_rows(tmp_path / "valid.jsonl", lambda rows: rows[0].update(target="[red]\x1b[2J"))
    terminal_end, process_end = pty.openpty()
    environment = {**os.environ, **ENVIRONMENT, "TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(
        [*DIRECTLY, "train", job], stdin=process_end, stdout=process_end, stderr=process_end, env=environment
    ) as process:
        os.close(process_end)
        shown = b""
        with pytest.raises(OSError, match="Input/output"), open(terminal_end, "rb", buffering=0) as terminal:  # noqa: PTH123
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0, shown.decode()
    for wanted in ("━", "loss", "lr", "audio s/s", "data wait", "left", "[/bold]", "best WER", "memory"):
        assert wanted in shown.decode()
    screen = Text.from_ansi(shown.decode().rpartition("\x1b[2K")[2].replace("\r", "")).plain
    assert re.search(r"validation +step +loss +acc +WER +CER.*\n\[/bold\] +8 ", screen), screen
    assert re.search(r"reference +hypothesis *\n\[red\]\\x1b\[2J ", screen), screen
