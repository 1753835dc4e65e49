"""The main rank validates a job once, and the other ranks get the same job."""

import pickle
from contextlib import ExitStack
from unittest import mock

import pytest

import accel_asr
from accel_asr.job.source import JobSource
from accel_asr.run_dir.status import RunRecord
from accel_asr.training.resume.start_plan import StartPlan, plan_resume
from tests.support import ROOT, command, write_job


def test_a_new_run_validates_its_job_once(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1})
    with mock.patch.object(JobSource, "validate", autospec=True, side_effect=JobSource.validate) as validate:
        command("train", job)
    assert validate.call_count == 1


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.stem)
def test_another_rank_gets_the_same_job(path):
    plan = StartPlan(accel_asr.load_job(path), RunRecord(began_with="", given=[]))
    assert pickle.loads(pickle.dumps(plan)).job.model_dump() == plan.job.model_dump()


def test_another_rank_gets_the_overrides_and_the_checkpoint_of_a_resume(finished):
    with ExitStack() as cleanup:
        received = pickle.loads(pickle.dumps(plan_resume(finished, ["train.epochs=5"], cleanup)))
    assert (received.job.train.epochs, received.changed_keys) == (5, ["train.epochs"])
    assert received.checkpoint.state.step == 24
