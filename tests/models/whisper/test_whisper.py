import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import transformers

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from tests.models.support import inputs_of, trained, transcripts, untrained
from tests.support import command, edit_rows, events, refused, sets

FULL = {"model.window": "full", "model.margin_seconds": None, "model.dropout": None}


def give_languages(manifest, *languages):
    edit_rows(manifest, lambda rows: [{**row, "language": languages[n % len(languages)]} for n, row in enumerate(rows)])


def test_two_languages_share_a_batch_and_the_loss_is_that_of_transformers(tmp_path, tiny):
    family, model = untrained(tiny.job(tmp_path, "whisper", {"model.pretrained": "whisper-30", **FULL}))
    first, second = read_manifest(tmp_path / "train.jsonl")[:2]
    utterances = [replace(first, language="German", target="ab"), replace(second, target="c")]
    inputs, processor = inputs_of(family, utterances), transformers.AutoProcessor.from_pretrained(tiny["whisper-30"])
    start, task, end = "<|startoftranscript|>", "<|transcribe|><|notimestamps|>", "<|endoftext|>"
    spelled = processor.tokenizer.decode
    assert [spelled(row) for row in inputs["tokens"]] == [f"{start}<|de|>{task} ab", f"{start}<|en|>{task} c{end}"]
    assert spelled(inputs["targets"]) == f"<|de|> ab{end}<|en|> c{end}" and family.count(inputs) == 9

    features = processor([audio_io.load(row, 16_000) for row in utterances], sampling_rate=16_000, return_tensors="pt")
    labels = torch.full_like(inputs["tokens"], -100)
    labels.view(-1)[inputs["places"]] = inputs["targets"]
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(tiny["whisper-30"])
    wanted = reference(features.input_features, decoder_input_ids=inputs["tokens"], labels=labels).loss
    torch.testing.assert_close(model(**inputs).loss / 9, wanted)
    torch.testing.assert_close(
        model.features(inputs["waves"], inputs["speech_frames"]), features.input_features, atol=1e-4, rtol=0
    )


def test_too_many_tokens_and_too_many_seconds_are_reported_and_never_cut(tmp_path, tiny):
    job = tiny.job(tmp_path, "whisper", {"model.pretrained": "whisper-30", "data.max_seconds": 60, "data.valid": None})
    for name, seconds in (("fits", 30.0), ("long", 30.1)):
        soundfile.write(f"{name}.wav", np.random.default_rng(0).normal(0, 0.1, round(seconds * 16_000)), 16_000)
    rows = [("fits", "a"), ("long", "a"), ("train/0", "a" * 443), ("train/1", "a" * 444), ("train/2", "a <|en|>")]
    edit_rows(tmp_path / "train.jsonl", lambda _: [{"source": f"{name}.wav", "target": text} for name, text in rows])
    out = command("train", job).out
    assert "train.jsonl:2: long.wav (key long.wav, 30.10 s)" in out and "longer than the 30 s" in out
    assert "train.jsonl:4: train/1.wav (key train/1.wav, 449 tokens)" in out and "train.jsonl:5" in out
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == 2
    assert json.loads(command("evaluate", "run", "train.jsonl", "--json").out)["utterances"] == 5


def test_the_trimmed_window_is_the_longest_and_a_margin_and_a_share_is_full(tmp_path, tiny):
    utterances = read_manifest(tiny.job(tmp_path, "whisper").with_name("train.jsonl"))[:3]
    longest = max(len(audio_io.load(row, 16_000)) for row in utterances)
    family, _ = untrained(tiny.job(tmp_path, "whisper", {"model.full_share": 0.5}))
    short, full = sorted({inputs_of(family, utterances)["waves"].shape[1] for _ in range(40)})
    assert 0 <= short - (longest + 1600) < 320 and full == 32_000


def test_a_full_window_counts_whole_against_the_budget(tmp_path, tiny):
    command("train", tiny.job(tmp_path, "whisper", {**FULL, "data.batch_size": None, "data.batch_seconds": 8}))
    lines = events(tmp_path / "run", "train")
    assert len(lines) == 6 and all(line["padding"] > 0.4 for line in lines)


def test_a_language_that_whisper_lacks_borrows_a_token(tmp_path, tiny):
    job = tiny.job(tmp_path, "whisper")
    give_languages(tmp_path / "valid.jsonl", "en-GB", "rw")
    message = refused("train", job)
    assert "valid.jsonl:2" in message and 'model.borrow_language = { "rw" = "sw" }' in message
    command("train", job, *sets({"model.borrow_language.rw": "Swahili", "model.language": "rw"}))
    family, _ = trained("run")
    assert inputs_of(family, read_manifest(tmp_path / "valid.jsonl")[:2])["languages"] == ["en", "sw"]


def test_without_a_language_whisper_detects_it(tmp_path, tiny):
    job = tiny.job(tmp_path, "whisper", {"model.language": None, "data.valid": None})
    out = command("train", job).out
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(tiny["whisper"])
    family, _ = trained("run")
    features = family.description.extractor(soundfile.read("train/0.wav")[0], sampling_rate=16_000, return_tensors="pt")
    detected = reference.detect_language(features.input_features, generation_config=family.description.generation)
    assert (
        family.vocabulary.language_tokens[family.language] == detected.item()
        and f"language: {family.language}, as Whisper" in out
    )


def test_a_model_of_several_languages_picks_among_them(tmp_path, tiny):
    job = tiny.job(tmp_path, "whisper", {"model.language": None})
    give_languages(tmp_path / "train.jsonl", "de", "fr", None)
    assert 'train.jsonl:3: train/2.wav has no "language"' in refused("train", job)
    give_languages(tmp_path / "train.jsonl", "de", "fr")
    edit_rows(tmp_path / "train.jsonl", lambda rows: [{**row, "target": row["language"]} for row in rows])
    assert (
        "language: de, fr"
        in command("train", job, *sets({"train.epochs": 15, "optim.lr": 0.01, "train.valid_every": 99})).out
    )
    files = [f"valid/{n}.wav" for n in range(3)]
    german, french = (transcripts("run", files, "--set", f"model.language={code}") for code in ("de", "fr"))
    assert german != french
    assert all(found in both for found, *both in zip(transcripts("run", files), german, french, strict=True))


@pytest.mark.parametrize(("case", "wanted"), [(None, " ab (c)"), ("keep", " AB (C)")])
def test_capitals_are_lowered_and_what_is_learnt_can_be_written(tmp_path, tiny, case, wanted):
    job = tiny.job(tmp_path, "whisper", {"model.text_case": case})
    edit_rows(tmp_path / "train.jsonl", lambda rows: [{**rows[0], "target": "AB (C)"}, {**rows[1], "target": ""}])
    family, _ = untrained(job)
    tokenizer = family.vocabulary.tokenizer
    assert tokenizer.decode(inputs_of(family, read_manifest(tmp_path / "train.jsonl"))["tokens"][0, 4:]) == wanted
    assert (
        tokenizer.decode(family.text_settings.suppressed.anywhere) == "#"
        and not family.text_settings.suppressed.at_start
    )


def test_trainings_own_attention_and_decoder_give_the_loss_and_the_gradients_of_transformers(tmp_path, tiny):
    family, model = untrained(tiny.job(tmp_path, "whisper", {**FULL, "augment.enabled": False}))
    inputs = inputs_of(family, read_manifest(tmp_path / "train.jsonl")[:3])
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(
        tiny["whisper"], attn_implementation="eager"
    )
    logits = reference(
        model.features(inputs["waves"], inputs["speech_frames"]), decoder_input_ids=inputs["tokens"]
    ).logits
    wanted = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1)[inputs["places"]], inputs["targets"], reduction="sum"
    )
    loss = model.train()(**inputs).loss
    (loss + wanted).backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(parameter.grad, reference.model.get_parameter(name).grad, rtol=1e-3, atol=1e-4)
