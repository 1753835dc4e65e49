"""`export --format peft` writes an adapter that peft loads onto the pretrained model."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.hubs import COMMIT, hub_on_loopback
from tests.models.support import by_the_card, card_code, transcripts
from tests.models.tiny import LORA
from tests.support import checkpoints, command, edit_rows, refused, sets, tensors

# With this rate, two steps change the model so much that a lost or misplaced tensor would show.
BRIEF = {"train.epochs": None, "train.steps": 2, "optim.lr": 0.02, "optim.warmup_steps": 0, "data.valid": None}
MATRIX = pytest.mark.matrix
ABOVE_THE_ENCODER = [
    "encoder_projector",
    "decoder.embedding",
    "decoder.lstm",
    "decoder.decoder_projector",
    "joint.head",
]
# The case, its settings, whether the text has a new character, and the modules that are saved whole.
CASES = [
    pytest.param("whisper-lora", {"model.pretrained": "whisper-30"}, False, None, id="whisper", marks=MATRIX),
    pytest.param("ctc-lora", {}, True, ["ctc_head"], id="parakeet-extended"),
    pytest.param("ctc-lora", {"model.pretrained": "w2v-bert"}, False, ["lm_head"], id="w2v-bert", marks=MATRIX),
    pytest.param("ctc-lora", {"model.vocabulary": "new"}, False, ["ctc_head"], id="parakeet-new", marks=MATRIX),
    pytest.param("mms", {"model.lora": LORA}, False, ["lm_head"], id="mms", marks=MATRIX),
    pytest.param("mms", {"model.lora": LORA, "model.vocabulary": "new"}, True, ["lm_head"], id="mms-new", marks=MATRIX),
    pytest.param("granite-ctc-lora", {}, False, None, id="granite-ctc", marks=MATRIX),
    pytest.param("granite-ctc-lora", {}, True, ["encoder.out", "encoder.out_mid", "ctc_head"], id="granite-extended"),
    pytest.param("tdt-lora", {}, True, ABOVE_THE_ENCODER, id="tdt-extended"),
    pytest.param("rnnt", {"model.lora": LORA}, False, ABOVE_THE_ENCODER, id="rnnt", marks=MATRIX),
    pytest.param("seq2seq-lora", {}, False, None, id="canary"),
    pytest.param(
        "qwen3-asr-lora",
        {},
        False,
        ["model.multi_modal_projector.linear_1", "model.multi_modal_projector.linear_2"],
        id="qwen3-asr",
    ),
    pytest.param("granite-llm-lora", {}, False, ["model.projector"], id="granite-llm", marks=MATRIX),
]


@pytest.fixture
def short_answers(monkeypatch, uncut_loops):
    """A random model never ends its answer, so accel-asr and the exports get the same short limit."""
    monkeypatch.setattr("accel_asr.models.pretrained.search.token_limit", lambda seconds: 8)
    for module in ("prompted", "speech_llm"):
        monkeypatch.setattr(f"accel_asr.models.{module}.export.MAX_NEW_TOKENS", 8)


def model_by_the_card(folder):
    """Runs the code on an adapter's card as far as it has loaded the model."""
    loading, ending, _ = card_code(folder).partition("merge_and_unload()\n")
    names = {"folder": str(folder)}
    exec(loading + ending, names)
    return names["model"]


@pytest.mark.filterwarnings("ignore:.*tie:UserWarning")
@pytest.mark.parametrize(("case", "settings", "has_new_character", "whole_modules"), CASES)
def test_the_adapter_on_its_base_is_the_merged_model(
    tmp_path, tiny, short_answers, case, settings, has_new_character, whole_modules
):
    job = tiny.job(tmp_path, case, {**BRIEF, **settings})
    if has_new_character:
        edit_rows(tmp_path / "train.jsonl", lambda rows: rows[0].update(target="ü"))
    command("train", job)
    command("export", "run", "--format", "peft", "-o", "adapter")
    command("export", "run", "--format", "hf", "-o", "merged")
    assert peft.PeftConfig.from_pretrained("adapter").modules_to_save == whole_modules
    saved = load_file("adapter/adapter_model.safetensors")
    assert all(".lora_" in name or any(f".{module}." in name for module in whole_modules or ()) for name in saved)
    assert all(tensor.any() for name, tensor in saved.items() if ".lora_B." in name)

    adapted = model_by_the_card(tmp_path / "adapter")
    merged, report = type(adapted).from_pretrained("merged", output_loading_info=True)
    assert not any(report.values()), report
    expected = {name: tensor for name, tensor in merged.state_dict().items() if "masked_spec_embed" not in name}
    torch.testing.assert_close({name: adapted.state_dict()[name] for name in expected}, expected)

    files = ["valid/0.wav", "valid/1.wav"]
    ours = transcripts("run", files)
    assert transcripts("merged", files) == ours
    if "granite" not in case:  # their processors need torchaudio, so `make test-models` runs the rest of their cards
        from_adapter = [by_the_card(tmp_path / "adapter", file) for file in files]
        assert from_adapter == [by_the_card(tmp_path / "merged", file) for file in files]
        if case != "whisper-lora":  # a random Whisper rambles up to each side's own limit
            assert [text.replace("<unk>", "") for text in from_adapter] == ours


@pytest.mark.parametrize(
    "settings",
    [
        {"model.encoder": "whisper-30"},
        pytest.param({"model.encoder": "hubert"}, marks=MATRIX),
        pytest.param({"model.encoder": "parakeet", "model.lora": {**LORA, "parts": "llm, encoder"}}, marks=MATRIX),
    ],
)
def test_a_joined_speech_llm_keeps_its_projector_and_its_encoder_only_if_trained(
    tmp_path, tiny, short_answers, settings
):
    command("train", tiny.job(tmp_path, "speech-llm-lora", {**BRIEF, "optim.lr": 0.002, **settings}))
    command("export", "run", "--format", "peft", "-o", "adapter")
    assert (tmp_path / "adapter/encoder/model.safetensors").exists() == ("model.lora" in settings)
    assert not (tmp_path / "adapter/llm/model.safetensors").exists()
    ours = transcripts("run", ["valid/0.wav"])
    assert any(ours) and [by_the_card(tmp_path / "adapter", "valid/0.wav")] == ours


def test_the_adapter_names_its_base_on_the_hub_and_transformers_loads_it_by_itself(tmp_path, tiny, monkeypatch):
    with hub_on_loopback(tmp_path, monkeypatch) as hub:
        hub.publish(tiny["parakeet"])
        command("train", tiny.job(tmp_path, "ctc-lora", {**BRIEF, "model.pretrained": "acme/model"}))
        command("export", "run", "--format", "peft", "-o", "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/model", COMMIT)
    assert 'library_name: "peft"' in (tmp_path / "adapter/README.md").read_text()
    model = transformers.AutoModelForCTC.from_pretrained(tiny["parakeet"])
    model.load_adapter("adapter")
    name = "encoder.layers.0.self_attn.q_proj.lora_B.default.weight"
    assert torch.equal(model.state_dict()[name], tensors(tmp_path / "run")[name])


def test_a_run_whose_adapter_alone_would_be_wrong_is_refused(tmp_path, tiny):
    job = tiny.job(tmp_path, "ctc-lora", {**BRIEF, "model.lora": None})
    command("train", job)
    assert "was not trained with model.lora" in refused("export", "run", "--format", "peft", "-o", "adapter")
    second = {"output_dir": "second", "model.lora.rank": 2, "model.init_from": checkpoints(tmp_path / "run")[-1]}
    command("train", job, *sets(second))
    assert "not the pretrained model's" in refused("export", "second", "--format", "peft", "-o", "adapter")
    assert not (tmp_path / "adapter").exists()
