"""Choosing a device and a precision, and moving between devices."""

import json
import shutil
import threading
from unittest import mock

import pytest
import torch

import accel_asr
from accel_asr.data.audio import audio_io
from accel_asr.models.conformer.layers import FeedForward
from tests.checkpoint.test_format import FIXTURE
from tests.gpu.support import EXACT, IS_SIMULATED, as_a_t4, environment, linear_types
from tests.launching import DIRECTLY, Process, launcher
from tests.support import command, events, losses, sets, tensors, train_a_talker, write_job


def test_a_run_moves_between_the_cpu_and_cuda_in_mid_epoch(tmp_path):
    job, run = write_job(tmp_path, EXACT), tmp_path / "run"
    command("train", job, *sets({"output_dir": "unbroken", "train.device": "cpu"}))
    command("train", job, stop_at=3)
    command("resume", "--ckpt", run, "--set", "train.device=cpu", stop_at=7)
    command("train", job, stop_at=11)  # the resume's setting is kept
    command("resume", "--ckpt", run / "checkpoints/step-00000011", stop_at=13)
    command("train", job, "--set", "train.device=cuda")
    assert [line["device"] for line in events(run, "start")] == ["cuda", "cpu", "cpu", "cpu", "cuda"]
    assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-3)
    torch.testing.assert_close(tensors(run), tensors(tmp_path / "unbroken"), rtol=0, atol=1e-3)
    assert "is finished" in command("train", job, "--set", "train.device=cpu").out


def test_workers_are_the_default_and_change_nothing_on_any_thread(tmp_path):
    job = write_job(tmp_path, {**EXACT, "data.workers": None, "train.epochs": 1})
    command("train", job, *sets({"output_dir": "alone", "data.workers": 0}))
    with mock.patch.object(audio_io, "load", side_effect=audio_io.load) as load:
        thread = threading.Thread(target=accel_asr.train, args=(job,))
        thread.start()
        thread.join()
    assert load.call_count == 22 + 2 * 7, "this process reads only the statistics and two short validations"
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "alone"), rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, ("cuda", None, True)),
        ({"decode.precision": "fp16"}, ("cuda", torch.float16, True)),
        ({"decode.precision": "fp32"}, ("cuda", torch.float32, False)),
        ({"train.precision": "fp32"}, ("cuda", torch.float32, True)),
    ],
)
def test_the_test_evaluate_and_transcribe_decode_in_the_same_precision(tmp_path, settings, wanted):
    fastest = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    job = write_job(tmp_path, {**settings, "data.valid": None, "data.test": "valid.jsonl", "train.epochs": 1})
    for arguments in (["train", job], ["evaluate", "run", "valid.jsonl"], ["transcribe", "run", "valid/0.wav"]):
        with linear_types() as seen:
            command(*arguments)
        assert seen == {(wanted[0], wanted[1] or fastest, wanted[2])}
    with linear_types() as seen:
        accel_asr.load_model("run", {"train.device": "cpu"}).transcribe("valid/0.wav")
    assert {device for device, *_ in seen} == {"cpu"}


def test_a_run_from_before_the_key_goes_on_decoding_in_fp32(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "old")
    with linear_types() as seen:
        command("evaluate", "old/run", "old/valid.jsonl")
    assert seen == {("cuda", torch.float32, False)}
    command("resume", "--ckpt", "old/run")
    assert accel_asr.load_job("old/run/job.toml").decode.precision == "fp32"


def test_a_model_that_overflows_fp16_is_decoded_again_in_bf16(tmp_path):
    train_a_talker(write_job(tmp_path, {"train.epochs": 1}))
    forward = FeedForward.forward

    def evaluated(precision):
        arguments = ["--json", "--hyp", precision, "--set", f"decode.precision={precision}"]
        return json.loads(command("evaluate", "run", "valid.jsonl", *arguments).out), (tmp_path / precision).read_text()

    with mock.patch.object(FeedForward, "forward", lambda layer, x: forward(layer, x) * 2**30 / 2**30):
        (scores, texts), wanted = evaluated("fp16"), evaluated("bf16")
    assert (scores, texts) == wanted and scores["loss"] > 0 and scores["empty"] < 1


def test_an_overflow_in_the_validation_of_an_fp16_run_is_a_score_that_is_missing(tmp_path):
    job, forward = write_job(tmp_path, {"train.epochs": 1, "train.precision": "fp16"}), FeedForward.forward
    with mock.patch.object(
        FeedForward, "forward", lambda layer, x: forward(layer, x) * (1 if layer.training else 2**30)
    ):
        command("train", job)
    assert events(tmp_path / "run", "valid")[0]["loss"] is None


def test_a_t4_takes_fp16_and_is_warned_of_bf16(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1, "data.workers": 0})
    with as_a_t4():
        assert "Warning" not in command("train", job).err
        assert (
            'train.precision = "fp16"'
            in command("train", job, *sets({"output_dir": "bf16", "train.precision": "bf16"})).err
        )
        with linear_types() as seen:
            assert command("transcribe", "bf16", "valid/0.wav").err == ""
        assert "emulates it" in command("transcribe", "run", "valid/0.wav", "--set", "decode.precision=bf16").err
    assert events(tmp_path / "run", "start")[0]["precision"] == "fp16" and seen == {("cuda", torch.float16, True)}


@pytest.mark.skipif(not IS_SIMULATED, reason="it sets the simulated device's capability")
def test_a_t4_trains_and_tests_in_a_process_of_its_own(tmp_path):
    job = write_job(tmp_path, {"data.test": "valid.jsonl", "train.compile": True})
    with Process([*DIRECTLY, "train", job], tmp_path, environment(1) | {"FAKE_CUDA_CAPABILITY": "7.5"}) as process:
        assert process.wait() == 0 and "Nothing is compiled, since Triton is not installed" in process.text, (
            process.text
        )
    valid = [line["loss"] for line in events(tmp_path / "run", "valid")]
    assert events(tmp_path / "run", "start")[0]["precision"] == "fp16" and valid[-1] < valid[0]


def test_more_ranks_than_gpus_are_refused(tmp_path):
    with Process([*launcher("ddp", 2), "train", write_job(tmp_path)], tmp_path, environment(1)) as process:
        assert process.wait() != 0 and "started 2 ranks on this machine, but torch sees 1 GPU" in process.text
    assert not (tmp_path / "run").exists()
