"""Runs that release 0.1.0 (commit db4fdbc) stopped halfway must resume, average and transcribe with today's code.

`format-1/` holds those runs, their data and base models, and the script that wrote them. `unbroken-losses.json` has
the losses that the release logged for the same jobs without a break. Never write them again: add newer runs.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.stored_job import read_stored_job
from tests.support import command, events, state, tensors

FIXTURE = Path(__file__).with_name("format-1")
FAMILY_RUNS = [
    "conformer",
    "whisper",
    "ctc",
    "speech-llm",
    pytest.param("funasr-paraformer", marks=pytest.mark.funasr),
    pytest.param("funasr-sensevoice", marks=pytest.mark.funasr),
]
# Today's decoding cuts repetition loops, so a resume ranks these runs afresh and averages other checkpoints.
RANKED_AFRESH = ("whisper", "speech-llm")
# The losses are identical on the CPU that wrote the runs. Another CPU rounds differently.
TOLERANCE = 1e-4
# The runs were written with transformers 5.27. The wav2vec2 of 5.17 draws a random number for LayerDrop even when that
# is off, so its dropout masks are not those of the stored run, whichever release of ours resumes it.
MAY_DRAW_OTHER_CTC_MASKS = Version(transformers.__version__) < Version("5.27")


@pytest.fixture
def stored_runs(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "old"))


@pytest.fixture
def old_run(stored_runs):
    """A Conformer run with sharded optimizer files, a base of excluded tensors, and an average."""
    assert state(stored_runs / "run")["format_version"] == 1
    return stored_runs / "run"


def assert_has_unbroken_losses(run):
    unbroken = json.loads((FIXTURE / "unbroken-losses.json").read_text())[run.name]
    # The release scored its final average on a test set that is the validation set. Today's code validates it.
    expected = {"train": unbroken["train"], "valid": unbroken["valid"], "average": unbroken["test"]}
    if run.name in RANKED_AFRESH:
        del expected["average"]
    for event, losses in expected.items():
        assert [line["loss"] for line in events(run, event)] == pytest.approx(losses, abs=TOLERANCE), event


@pytest.mark.parametrize("arguments", [["resume", "--ckpt", "old/run"], ["train", "old/job.toml"]])
def test_a_format_1_run_resumes_as_its_own_release_did(old_run, arguments):
    command(*arguments)
    assert_has_unbroken_losses(old_run)


@pytest.mark.parametrize("name", FAMILY_RUNS)
def test_a_format_1_run_of_each_family_resumes_averages_and_transcribes(stored_runs, name):
    run = stored_runs / name
    assert 0 < state(run)["position"] < state(run)["epoch_batches"]

    command("average-best", run, "-o", "average")
    steps = state(Path("average"))["averaged"]
    averaged = [tensors(run / f"checkpoints/step-{step:08d}") for step in steps]
    mean = {key: torch.stack([weights[key] for weights in averaged]).mean(0) for key in averaged[0]}
    torch.testing.assert_close(tensors(Path("average")), mean)
    assert len(command("transcribe", run, "old/valid/0.wav").out.splitlines()) == 1

    command("resume", "--ckpt", run)
    if name == "ctc" and MAY_DRAW_OTHER_CTC_MASKS:
        pytest.skip("the run resumed, but an older transformers draws other dropout masks than the stored losses had")
    assert_has_unbroken_losses(run)


def test_a_stored_job_without_the_newer_keys_keeps_what_its_release_did(stored_runs):
    run = stored_runs / "whisper"
    job = read_stored_job(run / "job.toml", None, RunDir(run), [])
    assert job.data.allow_overlap
    assert not job.data.find_speech
    assert job.augment.no_speech_share == 0
    assert job.decode.precision == "fp32"
    assert job.checkpoint.base_weight == 0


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
