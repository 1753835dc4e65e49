"""`format-1/` holds a run as release 0.1.0 wrote it, on generated audio. Never write it again: add a newer one."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from accel_asr.job.source import JobSource, to_toml
from accel_asr.models.registry import resolve_job
from accel_asr.run_dir.stored_job import stored_job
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
    # The last is the average's, on a test set that is the validation set.
    found = [line["loss"] for line in events(old_run) if line["event"] in ("train", "valid", "average")]
    assert found == pytest.approx(wanted, abs=1e-4)


def test_a_stored_job_without_the_newer_keys_keeps_what_its_release_did(old_run, tiny, tmp_path):
    data = stored_job(old_run / "job.toml", None, old_run, []).data
    assert (data.allow_overlap, data.find_speech) == (True, False)
    text = re.sub(r"no_speech_share = .*", "", to_toml(resolve_job(JobSource(tiny.job(tmp_path, "whisper")))))
    assert stored_job(tmp_path / "job.toml", text, None, []).augment.no_speech_share == 0


def test_a_format_1_average_has_no_score_and_stays_the_result_until_it_is_validated(old_run):
    def result():
        return json.loads(command("status", old_run, "--json").out)["result"]

    assert (result()["path"], result()["scores"]) == (str(old_run / "average"), {})
    command("average-best", old_run)
    assert result()["scores"] and state(old_run / "average")["scores"]


def test_a_format_1_run_is_averaged_and_scored(old_run):
    command("average-best", old_run, "-o", "again")
    torch.testing.assert_close(tensors(Path("again")), tensors(old_run / "average"), rtol=0, atol=0)
    scores = json.loads(command("evaluate", old_run / "checkpoints/step-00000003", "old/valid.jsonl", "--json").out)
    assert scores["loss"] == pytest.approx(events(old_run, "valid")[0]["loss"], abs=1e-4)
    assert len(command("transcribe", old_run, "old/valid/0.wav").out.splitlines()) == 1
