"""A user's own family or encoder, imported from the job's folder."""

import hashlib
import shutil
import sys

import pytest

from accel_asr.checkpoint.state import read_state
from tests.support import ROOT, command, losses, refused, tensors, toy_job, write_job

ENCODER = """
from torch import nn
from accel_asr.models.conformer import Encoder

class Recurrent(Encoder):
    def __init__(self, options):
        super().__init__(options)
        self.stride = options.subsampling
        self.gru = nn.GRU(options.mel_bins, options.width, options.encoder_options["depth"], batch_first=True)

    def forward(self, features, frames):
        return self.gru(features[:, :: self.stride])[0]
"""


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    for name in ("my_family", "my_encoder"):
        sys.modules.pop(name, None)


def test_a_family_beside_the_job_trains_and_resumes_after_both_moved(tmp_path):
    (folder := tmp_path / "project").mkdir()
    shutil.copy(ROOT / "tests/toy.py", folder / "my_family.py")
    command("train", toy_job(folder, {"model.family": "my_family:ToyFamily", "optim.lr": 0.03}), stop_at=10)
    moved = folder.rename(tmp_path / "moved")
    del sys.modules["my_family"]
    allowed = refused("resume", "--ckpt", moved / "run").split()[-2:]
    assert allowed == ["--set", f"model.code_dir={moved}"]
    command("resume", "--ckpt", moved / "run", *allowed)
    assert sum(losses(moved / "run")[-8:]) < sum(losses(moved / "run")[:8])
    assert command("transcribe", moved / "run", moved / "valid/0.wav", *allowed).out.strip() in set("abcde")


def test_an_encoder_keeps_our_features_losses_and_search(tmp_path):
    (tmp_path / "my_encoder.py").write_text(ENCODER)
    command(
        "train", write_job(tmp_path, {"model.encoder": "my_encoder:Recurrent", "model.encoder_options": {"depth": 2}})
    )
    assert {"encoder.gru.weight_ih_l1", "ctc.weight", "decoder.output.weight"} <= set(tensors(tmp_path / "run"))
    assert "decoder rescore" in command("evaluate", "run", "valid.jsonl", "--set", "model.code_dir=.").out


def test_code_that_comes_with_a_model_is_not_run_unasked(tmp_path):
    shutil.copy(ROOT / "tests/toy.py", tmp_path / "my_family.py")
    command("train", toy_job(tmp_path, {"model.family": "my_family:ToyFamily", "train.epochs": 1}))
    sent = shutil.copytree(tmp_path / "run/average", tmp_path / "sent")
    del sys.modules["my_family"]
    sys.path.remove(str(tmp_path))
    (sent / "my_family.py").write_text((ROOT / "tests/toy.py").read_text() + "\nopen('ran', 'w').close()\n")
    rewrite_job(sent, lambda text: text.replace(f'code_dir = "{tmp_path}"', 'code_dir = "."'))
    assert f"--set model.code_dir={sent}" in refused("transcribe", sent, "valid/0.wav")
    assert not (tmp_path / "ran").exists()
    command("transcribe", sent, "valid/0.wav", "--set", f"model.code_dir={sent}")
    assert (tmp_path / "ran").exists()


def rewrite_job(folder, change):
    (folder / "job.toml").write_text(change((folder / "job.toml").read_text()))
    state = read_state(folder)
    state.checksums["job.toml"] = hashlib.sha256((folder / "job.toml").read_bytes()).hexdigest()
    (folder / "state.json").write_bytes(state.to_bytes())
