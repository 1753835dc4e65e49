"""A resume names the rows that an earlier release read differently. The stored run here is that release's own."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from tests.checkpoint.test_format import FIXTURE
from tests.support import command, edit_rows, refused, state

RESUME = ("resume", "--ckpt", "old/run")


@pytest.fixture(autouse=True)
def old_run(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "old")


def rewrite(name, change, subtype="PCM_16"):
    """Its length stays, so the run's digests cannot tell it from the file that it was trained on."""
    wave, rate = soundfile.read(name, dtype="float32")
    soundfile.write(name, change(wave), rate, subtype)


@pytest.mark.parametrize("rows_looked_into", [10_000, 0])
def test_training_audio_that_is_read_differently_is_named_and_needs_consent_once(rows_looked_into):
    rewrite("old/train/1.wav", lambda wave: np.stack([wave, -wave], 1))
    rewrite("old/train/2.wav", lambda wave: wave * 32768, "FLOAT")
    with mock.patch("accel_asr.data.index.building.ALWAYS_MEASURED", rows_looked_into):
        message = refused(*RESUME)
        assert "train.jsonl:2: train/1.wav" in message and "train.jsonl:3: train/2.wav" in message
        assert "train/0.wav" not in message and "--allow-data-change" in message
        warnings = command(*RESUME, "--allow-data-change").err
        assert "train/1.wav" in warnings and "starts again" not in warnings
        assert "differently" not in command(*RESUME, "--set", "train.epochs=9").err


def test_validation_audio_that_is_read_differently_restarts_the_ranking():
    rewrite("old/valid/0.wav", lambda wave: np.stack([wave, -wave], 1))
    assert "valid.jsonl:1: valid/0.wav" in command("average-best", "old/run").err
    assert "valid.jsonl:1: valid/0.wav" in refused(*RESUME)
    step = state(Path("old/run"))["step"]
    assert "ranking starts afresh" in command(*RESUME, "--allow-data-change").err
    assert state(Path("old/run"))["ranked_after"] == step


def test_rows_that_are_now_cut_or_left_out_are_named():
    def with_times(rows):
        rows[0] = {"id": rows[0]["key"], "audio": rows[0]["source"], "text": "a", "tmin": 0, "tmax": 0.1}

    edit_rows(Path("old/train.jsonl"), with_times)
    rewrite("old/train/1.wav", np.zeros_like)
    message = refused(*RESUME)
    assert "train.jsonl:1: train/0.wav" in message and "train.jsonl:2: train/1.wav" in message
    command(*RESUME, "--allow-data-change")
