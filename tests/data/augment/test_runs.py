"""A run with waveform augmentation resumes exactly, and names the sounds that it cannot use."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from tests.data.augment.test_effects import write_noise
from tests.support import assert_identical, checked, command, events, losses, refused, sets, toy_job, write_job

EFFECTS = {"augment.noise": "noise", "augment.reverb": 0.5, "augment.impulses": "noise/a.wav", "augment.telephone": 0.5}


@pytest.fixture(autouse=True)
def _noise():
    write_noise(seconds=0.2)


@pytest.mark.parametrize("case", ["conformer", "whisper", "ctc"])
def test_effects_change_training_but_not_validation_and_resume_exactly_with_other_workers(tmp_path, tiny, case):
    job = tiny.job(tmp_path, case, {**EFFECTS, "train.valid_at_start": True, "checkpoint.average_best": 0})
    assert "noise for 50% of the utterances, at 5 to 20 dB, from 1 recording" in command("train", job).out
    command("train", job, "--set", "output_dir=broken", stop_at=2)
    command("resume", "--ckpt", "broken", "--set", "data.workers=1")
    assert_identical(tmp_path / "run", tmp_path / "broken")

    off = {"output_dir": "clean", "augment.noise_share": 0, "augment.reverb": 0, "augment.telephone": 0}
    command("train", job, *sets(off), stop_at=1)
    assert losses(tmp_path / "clean")[0] != losses(tmp_path / "run")[0]
    assert events(tmp_path / "clean", "valid")[0] == events(tmp_path / "run", "valid")[0]


def test_a_manifest_without_text_gives_the_noise_of_its_folder_to_a_users_family(tmp_path):
    Path("noise.csv").write_bytes(b"\xef\xbb\xbfFile;Kind\r\nnoise/a.wav;fan\r\n\r\n")
    for name in ("noise", "noise.csv"):
        command("train", toy_job(tmp_path, {"augment.noise": name, "output_dir": f"{name}-run"}), stop_at=2)
    command("train", toy_job(tmp_path), stop_at=2)
    assert losses(tmp_path / "noise-run") == losses(tmp_path / "noise.csv-run") != losses(tmp_path / "run")


def test_a_resume_says_that_the_noise_has_changed_and_a_finished_run_needs_none_to_decode(tmp_path):
    command("train", write_job(tmp_path, {"augment.noise": "noise", "train.epochs": 1}), stop_at=2)
    write_noise("noise/b.wav")
    assert "The audio of augment.noise changed" in command("resume", "--ckpt", "run").err
    shutil.rmtree("noise")
    command("transcribe", "run", "valid/0.wav")
    assert not command("average-best", "run").err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: shutil.rmtree("noise"), "does not exist"),
        (lambda: Path("noise/a.wav").unlink(), "holds no audio"),
        (lambda: Path("noise/b.wav").write_text("not audio"), "b.wav"),
        (lambda: soundfile.write("noise/b.wav", np.zeros(800), 16_000), "digital silence"),
        (lambda: soundfile.write("noise/b.wav", np.zeros(0), 16_000), "b.wav"),
    ],
)
def test_unusable_noise_is_refused_by_train_check_and_init(tmp_path, spoil, message):
    job = write_job(tmp_path, {"augment.noise": "noise"})
    spoil()
    init = ("init", "train.jsonl", "-o", "new.toml", "--set", "augment.noise=noise")
    for said in (refused("train", job), str(checked(job, "--quick")["problems"]), refused(*init)):
        assert "augment.noise" in said and message in said
    assert not Path("run").exists()


def test_a_silent_response_in_a_large_collection_is_named_and_silences_no_utterance(tmp_path):
    soundfile.write("noise/a.wav", np.zeros(800), 16_000)
    job = write_job(tmp_path, {"augment.reverb": 1.0, "augment.impulses": "noise"})
    with mock.patch("accel_asr.data.augment.sounds._MAX_HELD_SECONDS", 0):
        assert "digital silence" in command("train", job, stop_at=1).err
    command("train", job, *sets({"augment.reverb": 0, "output_dir": "dry"}), stop_at=1)
    assert losses(tmp_path / "run") == losses(tmp_path / "dry")


def test_ratios_in_the_wrong_order_are_refused(tmp_path):
    assert "lowest ratio first" in refused("train", write_job(tmp_path, {**EFFECTS, "augment.noise_snr": [20, 5]}))
