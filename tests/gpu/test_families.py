"""The whole life of a model of each family on CUDA, in both half precisions."""

import functools
import json
import math
from unittest import mock

import pytest
import torch

from tests.models.funasr.small import CONFIGS
from tests.models.tiny import MODELS
from tests.support import command, events, losses, sets, state, tensors

QUICK = ["conformer", "whisper", "ctc", "tdt-lora", "speech-llm-lora"]
CASES = [*MODELS, *(f"funasr-{name}" for name in CONFIGS)]


@pytest.mark.usefixtures("short_hypotheses")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.matrix)])
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.matrix) for name in CASES]
)
def test_it_trains_resumes_averages_transcribes_and_exports(tmp_path, tiny, small, case, precision):
    settings = {"train.precision": precision, "train.valid_every": 2, "data.test": "valid.jsonl", "data.workers": 0}
    settings |= {"train.valid_at_start": False, "train.gradient_checkpointing": case == "speech-llm-lora"}
    maker, model = (small, case.removeprefix("funasr-")) if case.startswith("funasr") else (tiny, case)
    job, run = maker.job(tmp_path, model, settings), tmp_path / "run"
    # From the usual first scale, most of these four steps would overflow and be skipped.
    with mock.patch.object(torch.amp, "GradScaler", functools.partial(torch.amp.GradScaler, init_scale=16.0)):
        command("train", job, "--set", "output_dir=unbroken")
        command("train", job, stop_at=3)
        command("resume", "--ckpt", run)
    assert [(line["device"], line["precision"]) for line in events(run, "start")] == [("cuda", precision)] * 2
    assert len(losses(run)) == 4 and all(map(math.isfinite, losses(run)))
    assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=0.02)
    earlier, later = tensors(run / "checkpoints/step-00000002"), tensors(run)
    assert {tensor.dtype for tensor in later.values() if tensor.is_floating_point()} == {torch.float32}
    assert any(not torch.equal(earlier[name], later[name]) for name in later)

    command("average-best", run, "-o", "mean")
    assert state(tmp_path / "mean")["averaged"] == [2, 4]
    on_cuda, on_cpu = (
        json.loads(command("evaluate", "mean", "valid.jsonl", "--json", *sets({"train.device": device})).out)["loss"]
        for device in ("cuda", "cpu")
    )
    assert on_cuda == pytest.approx(state(tmp_path / "mean")["scores"]["loss"], rel=1e-3)
    assert on_cuda == pytest.approx(on_cpu, rel=0.1) and on_cuda != on_cpu
    assert len(command("transcribe", run, "valid/0.wav", "valid/1.wav", "--json").out.splitlines()) == 2
    command("export", run, "-o", "out")
    assert len(json.loads((tmp_path / "out/accel-asr-export.json").read_text())["files"]) > 1
