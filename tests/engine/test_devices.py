"""`train.device` on machines whose GPU torch cannot use, or can use only in part."""

import os
import tomllib
from unittest import mock

import pytest
import torch

from accel_asr.engine import devices
from accel_asr.engine.ranks import Ranks
from accel_asr.inference.evaluator import Evaluator
from accel_asr.job.source import JobSource
from accel_asr.models.migration import migrate
from tests.support import TOY_CODE, command, events, refused, sets, toy_job, write_job
from tests.toy import Toy


@pytest.fixture
def _without_cuda(monkeypatch, tmp_path):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_DRIVER_FILE", tmp_path / "absent")


def install_nvidia_smi(folder, monkeypatch, exit_code):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\nexit {exit_code}\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.usefixtures("_without_cuda")
@pytest.mark.parametrize(
    ("cuda", "visible", "remedy"),
    [
        (None, None, "Install a CUDA build"),
        ("13.0", None, "update the driver"),
        ("13.0", "7", 'DEVICES is "7". Unset it'),
    ],
)
def test_a_driver_whose_gpu_torch_does_not_see_is_named_with_the_remedy(tmp_path, monkeypatch, cuda, visible, remedy):
    install_nvidia_smi(tmp_path, monkeypatch, 0)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    job = toy_job(tmp_path, {"train.epochs": 1})
    for arguments in (["train", job], ["transcribe", "run", "valid/0.wav", *TOY_CODE]):
        warning = command(*arguments).err
        assert "has an NVIDIA driver, but torch sees no GPU" in warning and remedy in warning
    assert command("train", job, *sets({"output_dir": "cpu", "train.device": "cpu"})).err == ""
    assert remedy in refused("train", job, *sets({"output_dir": "cuda", "train.device": "CUDA"}))
    assert not (tmp_path / "cuda").exists()


@pytest.mark.usefixtures("_without_cuda")
def test_a_login_node_with_no_driver_gets_no_warning(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, 9)
    assert command("train", toy_job(tmp_path, {"train.epochs": 1})).err == ""


@pytest.mark.usefixtures("_without_cuda")
def test_a_run_that_names_cuda_resumes_and_decodes_on_a_machine_without_it(tmp_path):
    command("train", toy_job(tmp_path), stop_at=3)
    stored = tmp_path / "run/job.toml"
    stored.write_text(stored.read_text().replace('device = "auto"', 'device = "cuda"'))
    assert "add --set train.device=auto" in refused("resume", "--ckpt", "run", *TOY_CODE)
    assert "train.device should be" in refused("resume", "--ckpt", "run", *TOY_CODE, "--set", "train.device=gpu")
    command("transcribe", "run", "valid/0.wav", *TOY_CODE)
    command("resume", "--ckpt", "run", *TOY_CODE, "--set", "train.device=auto")
    assert tomllib.loads(stored.read_text())["train"]["device"] == "auto"


def test_a_launcher_that_asks_for_the_cpu_conflicts_with_a_job_that_asks_for_cuda(tmp_path):
    assert "the launcher asks for the CPU" in refused("train", toy_job(tmp_path, {"train.device": "cuda"}))


@pytest.mark.usefixtures("_without_cuda")
def test_on_a_mac_auto_takes_the_cpu_and_mps_must_be_asked_for(tmp_path):
    assert "sees no Apple GPU" in refused("train", toy_job(tmp_path, {"train.epochs": 1}), "--set", "train.device=mps")
    with (
        mock.patch.object(torch.backends.mps, "is_available", return_value=True),
        mock.patch.object(torch.accelerator, "is_available", return_value=True),
        mock.patch("accelerate.state.PartialState.default_device", torch.device("mps")),
        mock.patch.object(torch.mps, "device_count", return_value=1),
    ):
        assert 'train.device = "mps" tries the GPU' in command("train", "job.toml").err
        ranks = Ranks("mps")
        ranks.close()
    assert events(tmp_path / "run", "start")[0]["device"] == "cpu" and ranks.device.type == "mps"


def test_an_op_that_mps_lacks_is_refused_before_training_with_the_way_out(tmp_path):
    lacking = TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    with mock.patch.object(Toy, "logits", side_effect=lacking):
        assert 'float64. Set train.device = "cpu"' in refused("train", toy_job(tmp_path))


def test_a_budget_that_was_sized_for_a_gpu_does_not_fill_the_memory_of_a_cpu_that_decodes(tmp_path):
    command("train", toy_job(tmp_path, {"data.batch_size": None, "data.batch_seconds": 5000, "train.epochs": 1}))
    with mock.patch.object(Evaluator, "run", autospec=True, side_effect=Evaluator.run) as run:
        command("transcribe", "run", "valid/0.wav", *TOY_CODE)
        command("transcribe", "run", "valid/0.wav", *TOY_CODE, "--set", "data.batch_seconds=900")
    assert [call.args[0].data.batch_seconds for call in run.call_args_list] == [240, 900]


@pytest.mark.parametrize(
    ("stored", "precision"),
    [
        ('model.family = "conformer"\ncheckpoint.exclude = ["encoder"]', "fp32"),
        ('model.family = "whisper"\ncheckpoint.exclude = []', "fp32"),
        ('model.family = "whisper"\ncheckpoint.exclude = ["encoder"]', "auto"),
        ('model.family = "ctc"\ncheckpoint.exclude = ["encoder"]\ntrain.precision = "fp32"', "fp32"),
        ('model.family = "funasr"\ncheckpoint.exclude = ["auto"]', "fp32"),
        ('model.family = "funasr"\nmodel.lora.rank = 4\ncheckpoint.exclude = ["auto"]', "auto"),
        ('model.family = "conformer"\ndecode.precision = "auto"', "auto"),
    ],
)
def test_a_stored_job_without_decode_precision_decodes_as_its_release_did(tmp_path, stored, precision):
    assert migrate(JobSource(tmp_path / "job.toml", text=stored)).table["decode"]["precision"] == precision


def test_auto_is_bf16_only_for_a_run_that_began_on_cores_with_it_and_is_on_such_cores(tmp_path):
    def launch(has_bf16, run, stop_at, *more):
        with (
            mock.patch("torch.backends.cpu.get_cpu_capability", return_value="AVX512"),
            mock.patch("torch.cpu.get_capabilities", return_value={"avx512_bf16": has_bf16}),
        ):
            command("train", write_job(tmp_path, {"output_dir": run}), *more, stop_at=stop_at)
        return events(tmp_path / run, "start")[-1]["precision"]

    assert [launch(True, "a", 1), launch(False, "a", 2), launch(True, "a", 3)] == ["bf16", "fp32", "bf16"]
    assert [launch(False, "b", 1), launch(True, "b", 2)] == ["fp32", "fp32"]
    assert launch(True, "c", 1, "--set", "train.precision=fp32") == "fp32"
