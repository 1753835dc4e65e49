import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import accel_asr
from tests.support import assert_identical, command, stopping_at, train_a_talker, write_job
from tests.test_docs import code_blocks


def test_the_documented_program_runs_and_a_stopped_job_goes_on(tmp_path, capsys):
    job = write_job(tmp_path)
    Path("clips").mkdir()
    shutil.copy("valid/0.wav", "clips/a1.wav")
    with stopping_at(3), pytest.raises(accel_asr.Stopped):
        accel_asr.train(accel_asr.load_job(job, {"train.epochs": 2}))
    exec(code_blocks("docs/python.md", "python")[0], names := {})
    command("train", job, "--set", "train.epochs=2", "--set", "output_dir=by-command")
    assert_identical(names["run"], tmp_path / "by-command")
    with pytest.raises(accel_asr.UserError, match='Did you mean "epochs"'):
        accel_asr.load_job(job, {"train.epoch": 2})
    assert accel_asr.load_job(job, {"data.valid": {"a": Path("valid.jsonl")}}).data.valid == {
        "a": tmp_path / "valid.jsonl"
    }


def test_a_model_gives_the_commands_text_for_files_and_for_samples(tmp_path):
    train_a_talker(write_job(tmp_path, {"train.epochs": 1}))
    model, files = accel_asr.load_model("run"), ["valid/0.wav", Path("valid/1.wav")]
    wanted = command("transcribe", "run", *files).out.splitlines()
    assert all(wanted) and [transcript.text for transcript in model.transcribe_files(files)] == wanted
    samples, rate = soundfile.read(files[0], dtype="int16")
    assert model.transcribe(np.stack([0 * samples, samples], 1), rate, channel=1) == model.transcribe(files[0])
    for wrong in ([samples], [samples, 0], [samples[None], rate]):
        with pytest.raises(accel_asr.UserError, match=r"sample_rate, .* as \(frames, channels\)"):
            model.transcribe(*wrong)
