"""`format-1/` holds a run as release 0.1.0 wrote it, on generated audio. Never write it again: add a newer one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import command, events, state, tensors

FIXTURE = Path(__file__).with_name("format-1")


@pytest.fixture
def old_run(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "old")
    assert state(tmp_path / "old/run")["format_version"] == 1
    return tmp_path / "old/run"


@pytest.mark.parametrize("arguments", [["resume", "--ckpt", "old/run"], ["train", "old/job.toml"]])
def test_a_format_1_run_resumes_as_its_own_release_did(old_run, arguments):
    command(*arguments)
    wanted = json.loads((FIXTURE / "unbroken-losses.json").read_text())
    assert [line["loss"] for line in events(old_run) if "loss" in line] == pytest.approx(wanted, abs=1e-4)


def test_a_format_1_run_is_averaged_and_scored(old_run):
    command("average-best", old_run, "-o", "again")
    torch.testing.assert_close(tensors(Path("again")), tensors(old_run / "average"), rtol=0, atol=0)
    scores = json.loads(command("evaluate", old_run / "checkpoints/step-00000003", "old/valid.jsonl", "--json").out)
    assert scores["loss"] == pytest.approx(events(old_run, "valid")[0]["loss"], abs=1e-4)
    assert len(command("transcribe", old_run, "old/valid/0.wav").out.splitlines()) == 1
