"""Where pretrained weights come from, and LoRA on top of them."""

import json
import shutil
import signal

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.support import untrained
from tests.models.tiny import LORA
from tests.support import assert_identical, checkpoints, command, events, losses, refused, sets, state, tensors

pytestmark = pytest.mark.usefixtures("short_hypotheses")

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts a folder into a cache of the hub's own layout, as the main branch of a repository."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def publish(folder, name, revision):
        repository = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(revision)
        return shutil.copytree(folder, repository / "snapshots" / revision)

    return publish


def scored(model, *more):
    return json.loads(command("evaluate", model, "valid.jsonl", "--json", *more).out)["loss"]


def test_a_hubs_base_is_pinned_by_revision_and_not_stored(tmp_path, tiny, hub):
    snapshot = hub(tiny["llama"], "acme/lm", OLD)
    hub(tiny["whisper"], "acme/ears", OLD)
    job = tiny.job(tmp_path, "speech-llm-lora", {"model.llm": "acme/lm", "model.encoder": "acme/ears"})
    assert f"acme/lm@{OLD}" in command("train", job, "--set", "output_dir=unbroken").out
    command("train", job, stop_at=2)
    hub(tiny["other-llama"], "acme/lm", NEW)
    command("train", job)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert not (tmp_path / "run/base").exists()
    assert all(name.startswith("projector.") or ".lora_" in name for name in tensors(tmp_path / "run"))
    assert not (tmp_path / "run/first-weights").exists()
    assert scored("run") == events(tmp_path / "run", "average")[-1]["loss"]

    command("train", job, *sets({"output_dir": "named", "model.llm": f"acme/lm@{OLD}"}))
    assert losses(tmp_path / "named") == losses(tmp_path / "run")
    shutil.copy(tiny["other-llama"] / "model.safetensors", snapshot)
    assert "is not the base" in refused("evaluate", "run", "valid.jsonl")
    shutil.rmtree(snapshot)
    assert f"acme/lm@{OLD}" in refused("evaluate", "run", "valid.jsonl")


def test_a_local_base_is_stored_once_and_no_other_will_do(tmp_path, tiny, hub):
    hub(tiny["whisper"], "acme/ears", OLD)
    shutil.copytree(tiny["llama"], tmp_path / "lm")
    job = tiny.job(tmp_path, "speech-llm-lora", {"model.llm": "lm", "model.encoder": "acme/ears"})
    command("train", job, stop_at=2)
    shutil.rmtree(tmp_path / "lm")
    command("resume", "--ckpt", "run")
    assert {name.split(".")[0] for name in tensors(tmp_path / "run/base")} == {"llm"}
    assert scored("run") == events(tmp_path / "run", "average")[-1]["loss"]

    command("train", job, *sets({"output_dir": "other", "model.llm": tiny["other-llama"], "train.steps": 1}))
    assert "is not the base" in refused("evaluate", "run", "valid.jsonl", "--base", "other")
    weights = tensors(tmp_path / "run")
    del weights["projector.output.bias"]
    save_file({**weights, **tensors(tmp_path / "run/base")}, tmp_path / "partial.safetensors")
    start = {"output_dir": "partial", "model.llm": tiny["llama"], "model.init_from": "partial.safetensors"}
    assert "projector.output.bias" in refused("train", job, *sets({**start, "model.init_exclude": ["encoder"]}))


@pytest.mark.parametrize(("case", "more"), [("whisper-lora", {}), ("ctc-lora", {"model.pretrained": "wavlm"})])
def test_every_adapter_gets_a_gradient_with_gradient_checkpointing(tmp_path, tiny, case, more):
    job = tiny.job(tmp_path, case, {"train.gradient_checkpointing": True, "data.valid": None, **more})
    command("train", job)
    moments = {
        name: moment for name, moment in tensors(tmp_path / "run", "optimizer").items() if name.endswith("exp_avg")
    }
    adapters = [name for name in tensors(tmp_path / "run") if ".lora_" in name]
    assert len(adapters) >= 8 and all(moments[f"{name}.exp_avg"].any() for name in adapters)
    command("train", job, *sets({"output_dir": "plain", "train.gradient_checkpointing": False}))
    assert_identical(tmp_path / "run", tmp_path / "plain")


def test_a_base_in_half_precision_changes_no_result_and_no_stored_weight(tmp_path, tiny):
    job = tiny.job(tmp_path, "whisper-lora", {"train.precision": "bf16", "train.valid_at_start": False})
    command("train", job, stop_at=2)
    command("train", job)
    command("train", job, *sets({"output_dir": "whole", "checkpoint.exclude": []}))
    run, whole = tmp_path / "run", tmp_path / "whole"
    assert events(run, "start")[0]["parameter_bytes"] < 0.85 * events(whole, "start")[0]["parameter_bytes"]
    torch.testing.assert_close({**tensors(run), **tensors(run / "base")}, tensors(whole), rtol=0, atol=0)


def test_lora_follows_a_first_stage_that_trained_the_projector(tmp_path, tiny, hub):
    hub(tiny["llama"], "acme/lm", OLD)
    hub(tiny["other-llama"], "acme/other", OLD)
    job = tiny.job(tmp_path, "speech-llm", {"model.llm": "acme/lm"})
    command("train", job)
    second = {"output_dir": "second", "model.init_from": "run", "model.lora.rank": 2}
    assert "was trained from acme/lm" in refused("train", job, *sets({**second, "model.llm": "acme/other"}))
    command("train", job, *sets(second))
    assert events(tmp_path / "second", "valid")[0]["loss"] == events(tmp_path / "run", "valid")[-1]["loss"]
    assert any(name.startswith("llm.") for name in state(tmp_path / "second")["excluded"]["pinned"])


def test_a_restarted_part_goes_back_to_its_pretrained_weights(tmp_path, tiny):
    command("train", tiny.job(tmp_path, "whisper", {"optim.lr": 0.01, "data.valid": None}), stop_at=2)
    command("resume", "--ckpt", "run", "--exclude", "decoder", "--set", "optim.lr=0.0")
    saved, first = tensors(tmp_path / "run"), load_file(tiny["whisper"] / "model.safetensors")
    assert torch.equal(saved["decoder.layers.0.fc1.weight"], first["model.decoder.layers.0.fc1.weight"])
    assert not torch.equal(saved["encoder.layers.0.fc1.weight"], first["model.encoder.layers.0.fc1.weight"])


def test_lora_keys_choose_the_layers(tmp_path, tiny):
    settings = {"model.lora": {**LORA, "layers": "q_proj, v_proj"}, "model.freeze": ["encoder"], "data.valid": None}
    command("train", tiny.job(tmp_path, "whisper", settings))
    names = [name.split(".") for name in tensors(tmp_path / "run")]
    assert {(name[0], name[4]) for name in names} == {("decoder", "q_proj"), ("decoder", "v_proj")}


def test_a_pickle_is_read_only_when_asked_for(tmp_path, tiny):
    folder = shutil.copytree(tiny["hubert"], tmp_path / "old")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    job = tiny.job(tmp_path, "ctc", {"model.pretrained": "old"})
    assert "model.allow_pickle" in refused("train", job)
    assert scored("old", "--set", "model.allow_pickle=true") == scored(tiny["hubert"])


def test_weights_that_the_files_lack_are_not_left_random(tmp_path, tiny):
    file = shutil.copytree(tiny["whisper"], tmp_path / "holed") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if "layers.1.fc2" not in name}, file)
    job = tiny.job(tmp_path, "whisper", {"model.pretrained": "holed"})
    assert "layers.1.fc2.weight" in refused("train", job)
    file.write_bytes(b"version https://git-lfs")
    assert "cannot read its weights" in refused("train", job)


def test_a_stop_in_the_first_validation_loses_nothing(tmp_path, tiny):
    job = tiny.job(tmp_path, "ctc")
    command("train", job, "--set", "output_dir=unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("accel_asr.training.session.report_summary", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert "before the first step" in command("train", job, expect=75).out
    command("resume", "--ckpt", "run")
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert [entry["step"] for entry in state(tmp_path / "run")["history"]] == [4] and len(
        checkpoints(tmp_path / "run")
    ) == 1


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("whisper", {"model.pretrained": None}, "model.pretrained is required"),
        ("whisper", {"model.pretrained": "./absent"}, "absent does not exist"),
        ("whisper", {"model.pretrained": "acme/absent"}, "could not be had from the hub"),
        ("whisper", {"model.pretrained": "train"}, "has no config.json"),
        ("whisper", {"model.pretrained": "wav2vec2"}, 'model.family = "ctc"'),
        ("ctc", {"model.pretrained": "whisper"}, 'model.family = "whisper"'),
        ("ctc", {"model.language": "en"}, "model.language has no effect"),
        ("seq2seq", {"model.pretrained": "qwen3-asr"}, 'not one of canary. Try model.family = "speech-llm"'),
        ("seq2seq", {"model.language": "Swahili"}, 'model.language: the model has no language "Swahili"'),
        ("qwen3-asr", {"model.prompt": "<audio> Listen"}, "should not hold <audio>"),
        ("granite-llm", {"model.prompt": "<|audio|>"}, "should hold the audio token <|audio|> once"),
        ("speech-llm", {"model.llm": "wav2vec2"}, "not a causal language model"),
        ("speech-llm", {"model.prompt": "Listen"}, "<audio> once"),
        ("whisper", {"model.lora": {"r": 8}}, 'model.lora has no key "r". Its keys are rank'),
        ("whisper", {"model.lora": {"rank": 0}}, "model.lora.rank should be greater than 0"),
        ("whisper", {"model.lora": {"layers": ["query"]}}, "There are k_proj"),
        ("whisper", {"model.lora": {"parts": ["llm"]}}, "adapters go into encoder, decoder"),
        ("whisper", {"model.window": "full"}, "margin_seconds has no effect"),
        ("whisper", {"checkpoint.exclude": ["encoder"]}, "training would be lost"),
    ],
)
def test_mistakes_are_explained(tmp_path, tiny, case, settings, message):
    assert message in refused("train", tiny.job(tmp_path, case, settings))


def test_a_constant_buffer_is_left_out_with_its_base(tmp_path, tiny):
    job = tiny.job(tmp_path, "ctc-lora", {"model.pretrained": "rotary", "model.train_feature_encoder": True})
    assert "train_feature_encoder has no effect" in command("train", job).out
    assert any(name.endswith("inv_freq") for name in state(checkpoints(tmp_path / "run")[-1])["excluded"]["keys"])


@pytest.mark.parametrize(("pattern", "lora"), [("encoder", LORA), ("encoder.", True), ("encoder.*", LORA)])
def test_a_frozen_part_gets_no_adapters_however_it_is_spelt(tmp_path, tiny, pattern, lora):
    _, model = untrained(tiny.job(tmp_path, "whisper", {"model.freeze": pattern, "model.lora": lora}))
    assert {name.split(".")[0] for name, parameter in model.named_parameters() if parameter.requires_grad} == {
        "decoder"
    }


def test_a_fully_tuned_part_can_be_restarted_though_it_holds_constants(tmp_path, tiny):
    command("train", tiny.job(tmp_path, "whisper"))
    longer = sets({"train.epochs": 2})
    assert "would never change" in refused("resume", "--ckpt", "run", "--exclude", "encoder.embed_positions", *longer)
    assert "restarted, by --exclude: encoder" in command("resume", "--ckpt", "run", "--exclude", "encoder", *longer).out
