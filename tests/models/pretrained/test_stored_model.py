"""Weights that are streamed from a model's files are those that transformers loads, and are never held twice."""

import json
import shutil
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from accel_asr.models.pretrained.export import save_model
from accel_asr.models.pretrained.source import Source
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.models.weights.tensors import is_placeholder
from scripts.real_models.processes import run_measured
from tests.models import tiny as makers
from tests.support import refused, sets

SEQ2SEQ = hf.AutoModelForSpeechSeq2Seq


def assert_loads_as_in_transformers(folder, auto_class):
    stored = StoredModel.open(Source(folder, "MODEL"), auto_class, allow_pickle=False)
    assert all(is_placeholder(parameter) for parameter in stored.model.parameters() if parameter.ndim > 1)
    save_model(folder.with_name("saved"), stored.model, stored.weights)
    reference = auto_class.from_pretrained(folder, dtype=torch.float32)
    for model in (stored.load(), auto_class.from_pretrained(folder.with_name("saved"))):
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        *((name, SEQ2SEQ) for name in ("whisper", "canary", "qwen3-asr", "granite-llm")),
        *((name, hf.AutoModelForCTC) for name in ("granite-ctc", "parakeet", "rotary")),
    ],
)
def test_a_model_is_read_and_saved_as_transformers_does(tmp_path, tiny, name, auto_class):
    assert_loads_as_in_transformers(shutil.copytree(tiny[name], tmp_path / "model"), auto_class)
    assert load_file(tmp_path / "saved/model.safetensors").keys() == load_file(tiny[name] / "model.safetensors").keys()


def test_the_names_of_earlier_releases_are_read(tmp_path, tiny):
    file = shutil.copytree(tiny["wav2vec2"], tmp_path / "old") / "model.safetensors"
    renamed = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): tensor
        for name, tensor in load_file(file).items()
    }
    assert any(name.endswith("weight_g") for name in renamed)
    save_file(renamed, file)
    assert_loads_as_in_transformers(file.parent, hf.AutoModelForCTC)


def test_experts_that_transformers_joins_are_joined_across_shards(tmp_path):
    config = hf.MixtralConfig(vocab_size=20, num_local_experts=11, num_key_value_heads=2, **makers.SIZES)
    hf.MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path / "experts", max_shard_size="20KB")
    names = json.loads((tmp_path / "experts/model.safetensors.index.json").read_text())["weight_map"]
    assert any(".experts.10." in name for name in names)
    assert_loads_as_in_transformers(tmp_path / "experts", hf.AutoModelForCausalLM)


def test_a_model_that_needs_its_own_peft_adapter_is_refused(tmp_path, tiny):
    folder = shutil.copytree(tiny["granite-llm"], tmp_path / "granite-3")
    (folder / "adapter_config.json").write_text("{}")
    assert "has a peft adapter" in refused("transcribe", folder, "any.wav")
    (folder / "config.json").unlink()
    assert "has a peft adapter" in refused("transcribe", folder, "any.wav")


@pytest.mark.matrix
def test_no_command_holds_the_weights_twice(tmp_path, tiny, monkeypatch):
    wide = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "initializer_range": 0.02}
    with monkeypatch.context() as patch:
        patch.setattr(makers, "FAST_CONFORMER", makers.FAST_CONFORMER | wide)
        makers.parakeet(tmp_path / "large")
    weight_bytes = (tmp_path / "large/model.safetensors").stat().st_size
    assert weight_bytes > 500e6
    settings = {"model.pretrained": "large", "data.valid": None, "data.batch_size": 1, "optim.name": "sgd"}
    job = tiny.job(
        tmp_path,
        "ctc",
        {**settings, "optim.momentum": 0.0, "train.epochs": None, "train.steps": 2, "checkpoint.every": 1},
    )

    def peak(*arguments):
        return run_measured([sys.executable, "-m", "accel_asr", *arguments], tmp_path / "log").peak_bytes

    def share(*arguments):
        return (peak(*arguments) - baseline) / weight_bytes

    baseline = peak("transcribe", tiny["parakeet"], "valid/0.wav")
    peak("train", job, *sets({"checkpoint.keep_last": 2}))
    assert 0.9 < share("transcribe", "large", "valid/0.wav") < 1.3
    assert share("average-best", "run", "--last") < 0.3
    assert share("transcribe", "run/average", "valid/0.wav") < 1.3
    assert share("export", "run/average", "-o", "out") < 0.3
