"""The suite that every family passes, with and without LoRA."""

import json

import pytest
import torch

from scripts import tones
from tests.launching import DIRECTLY, Process, run_on_ranks, task
from tests.models.support import by_the_card, transcripts
from tests.models.tiny import MODELS
from tests.support import (
    EAGER_CONFORMER,
    LEARNT,
    assert_identical,
    command,
    events,
    losses,
    sets,
    state,
    tensors,
    write_easy_corpus,
)

# `make test` resumes these. `make test-all` resumes the others too, and takes all through each engine.
QUICK = [
    "conformer",
    "whisper",
    "ctc",
    "ctc-lora",
    "speech-llm-lora",
    "granite-ctc-lora",
    "tdt-lora",
    "seq2seq-lora",
]
QUICK_ON_RANKS = ["conformer", "whisper-lora", "ctc", "speech-llm-lora", "tdt-lora"]
QUICK_LEARNERS = ["conformer", "whisper", "wav2vec2"]
LEARNING = {
    "conformer": ("conformer", EAGER_CONFORMER),
    "whisper": ("whisper", {"model.pretrained": "whisper-30", "model.dropout": None, "optim.lr": 5e-3}),
    "whisper-lora": (
        "whisper-lora",
        # A random base has never been trained on a full window, which is what it is scored on.
        {"model.pretrained": "whisper-30", "model.lora": {"rank": 16}, "optim.lr": 3e-3, "model.full_share": 0.25},
    ),
    "parakeet": ("ctc", {"model.pretrained": "parakeet", "model.dropout": 0.0}),
    "wav2vec2": ("ctc", {"model.train_feature_encoder": True, "model.dropout": 0.0, "optim.lr": 3e-3}),
    "speech-llm": ("speech-llm", {"model.encoder": "parakeet", "model.freeze": ["encoder"], "optim.lr": 5e-3}),
    "speech-llm-lora": (
        "speech-llm-lora",
        {"model.encoder": "whisper-30", "model.lora": {"rank": 16}, "optim.lr": 5e-3},
    ),
    "tdt": ("tdt", {"model.dropout": 0.0, "train.epochs": 12}),
    "rnnt": ("rnnt", {"model.dropout": 0.0, "model.vocabulary": "new"}),
    "canary": ("seq2seq", {"model.dropout": 0.0}),
    "qwen3-asr": ("qwen3-asr", {"model.language": "en"}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK_LEARNERS else pytest.mark.matrix) for name in LEARNING]
)
def test_it_learns_and_the_code_on_its_exports_card_gives_its_transcripts(tmp_path, tiny, name):
    case, settings = LEARNING[name]
    write_easy_corpus(tmp_path, "é", longest=3 if case == "conformer" else 1)  # é extends a CTC vocabulary
    settings = {"train.epochs": 7, "optim.lr": 5e-3, **settings}
    out = command("train", tiny.job(tmp_path, case, {**LEARNT, "train.valid_at_start": True, **settings})).out
    first, last = events(tmp_path / "run", "valid")
    assert first["step"] == 0 and first["cer"] > 70 and last["cer"] < 50 and last["loss"] < first["loss"], (first, last)
    (result,) = events(tmp_path / "run", "average")
    # `auto` may take a blend that gets three more of the twelve clips wrong, since that is within chance.
    assert result["wer"] <= last["wer"] + (first["wer"] - last["wer"]) / 2
    assert f"Validation went from WER {first['wer']:.2f}% at the start to WER {result['wer']:.2f}%" in out

    command("export", "run", "-o", "out")
    files = [f"valid/{number}.wav" for number in range(3)]
    if case == "conformer":  # ONNX takes any length
        tones.write_corpus(tmp_path / "more.jsonl", ["a", "ace bed " * 4, "dab " * 70])
        files += [f"more/{number}.wav" for number in range(3)]
    ours = transcripts("run", files)
    assert any(ours) and [by_the_card(tmp_path / "out", file) for file in files] == ours
    if case.startswith(("whisper", "ctc", "tdt", "rnnt", "seq2seq", "qwen3-asr")):
        assert transcripts("out", files) == ours


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in QUICK else pytest.mark.matrix) for case in MODELS]
)
@pytest.mark.usefixtures("short_hypotheses")
def test_it_resumes_exactly_and_averages(tmp_path, tiny, case):
    job = tiny.job(tmp_path, case, {"train.valid_every": 2, "data.test": "valid.jsonl"})
    command("train", job)
    command("train", job, "--set", "output_dir=broken", stop_at=1)
    command("resume", "--ckpt", "broken", stop_at=3)
    command("resume", "--ckpt", "broken")
    assert_identical(tmp_path / "run", tmp_path / "broken")
    command("average-best", "broken", "-o", "mean")
    assert state(tmp_path / "mean")["averaged"] == [2, 4]
    greedy = ("valid.jsonl", "--json", "--set", "decode.method=greedy")
    scores = json.loads(command("evaluate", "broken/average", *greedy).out)
    (validated,) = events(tmp_path / "run", "average")
    assert (scores["loss"], scores["cer"]) == (validated["loss"], validated["cer"])
    half = json.loads(command("evaluate", "broken/average", *greedy, "--set", "decode.precision=bf16").out)
    assert half["loss"] == pytest.approx(scores["loss"], rel=0.05) and half["loss"] != scores["loss"]


@pytest.mark.parametrize(
    ("config", "engine", "cases"),
    [
        pytest.param("ddp", "ddp", QUICK_ON_RANKS, marks=pytest.mark.matrix, id="ddp-quick"),
        pytest.param(
            "ddp", "ddp", ["ctc", *sorted(MODELS.keys() - QUICK_ON_RANKS)], marks=pytest.mark.matrix, id="ddp"
        ),
        pytest.param("zero3", "deepspeed", MODELS, marks=pytest.mark.matrix, id="zero3"),
        pytest.param("fsdp", "fsdp", MODELS, marks=pytest.mark.matrix, id="fsdp"),
    ],
)
def test_two_ranks_give_the_result_of_one_process(tmp_path, tiny, config, engine, cases):
    # SGD, since Adam would blow up the rounding noise in the gradient of a key's bias, which is zero.
    shared = {"optim.name": "sgd", "optim.momentum": 0.9, "optim.lr": 0.05, "train.valid_at_start": False}
    shared |= {"data.batch_size": 4, "train.batches_per_step": 2, "checkpoint.max_shard_size": "4KB"}
    tasks = {}
    for case in cases:
        settings = {**shared, "output_dir": case, "train.gradient_checkpointing": "lora" in case}
        job = tiny.job(tmp_path, case, settings, f"{case}.toml")
        command("train", job, *sets({"output_dir": f"{case}-alone", "train.gradient_checkpointing": False}))
        tasks[f"{case} begun"], tasks[case] = task("train", job, stop_at=2), task("resume", "--ckpt", case)
    skipping = tiny.job(tmp_path, "ctc", {**shared, "model.layerdrop": 0.5, "output_dir": "layerdrop"})
    tasks |= {"layerdrop": task("train", skipping), "export": task("export", "ctc", "-o", "exported")}
    rotary = tiny.job(tmp_path, "ctc", {**shared, "model.pretrained": "rotary", "output_dir": "rotary"}, "rotary.toml")
    results = run_on_ranks(tmp_path, config, {**tasks, "rotary": task("train", rotary)})
    assert results["export"].code == 0 and (tmp_path / "exported/model.safetensors").exists()
    assert results["rotary"].code == 0, results["rotary"].text

    for case in cases:
        run, alone = tmp_path / case, tmp_path / f"{case}-alone"
        assert results[case].code == 0, results[f"{case} begun"].text + results[case].text
        assert [(start["engine"], start["world_size"]) for start in events(run, "start")] == [(engine, 2)] * 2
        assert losses(run) == pytest.approx(losses(alone), rel=1e-4), case
        assert events(run, "valid")[0]["loss"] == pytest.approx(events(alone, "valid")[0]["loss"], rel=1e-4)
        torch.testing.assert_close(tensors(run), tensors(alone), rtol=1e-4, atol=1e-5)
    if config == "ddp":
        assert results["layerdrop"].code == 0 and len(losses(tmp_path / "layerdrop")) == 3
    else:
        assert results["layerdrop"].code == 2 and "model.layerdrop" in results["layerdrop"].err

    if config == "zero3":  # an excluded base, LoRA, a tied head and tiny shards, loaded by a new process
        checkpoint = tmp_path / "speech-llm-lora/checkpoints/step-00000003"
        assert len(list(checkpoint.glob("model-*.safetensors"))) > 2
        with Process([*DIRECTLY, "evaluate", checkpoint, "valid.jsonl", "--json"], tmp_path) as process:
            assert process.wait() == 0, process.text
        scores, wanted = json.loads(process.text.splitlines()[-1]), state(checkpoint)["scores"]
        assert (scores["loss"], scores["cer"]) == pytest.approx((wanted["loss"], wanted["cer"]), rel=1e-6)
