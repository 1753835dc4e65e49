"""Canary and the published audio LLMs, against transformers' own processors, forward passes and decoding."""

import contextlib
import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

from accel_asr.data.manifests import read_manifest
from accel_asr.engine.ranks import Ranks
from accel_asr.inference.loading import open_model
from accel_asr.models.pretrained.languages import english_name
from accel_asr.models.pretrained.options import BeamSection
from accel_asr.models.seq2seq.network import Network
from tests.models.support import card_code, trained, untrained
from tests.support import command, edit_rows, refused

CASES = {"seq2seq": "canary", "qwen3-asr": "qwen3-asr", "granite-llm": "granite-llm"}
JAPANESE = ("--set", "model.language=ja")
LENGTHS = [0, 1700, 9000, 16_000, 16_160, 21_000]  # Qwen3-ASR pads to 0.5 s, and works in chunks of 1 s


def noise(samples):
    return np.random.default_rng(samples).normal(0, 0.1, samples).astype(np.float32)


def started(tmp_path, tiny, case, **options):
    settings = {f"model.{key}": value for key, value in options.items()}
    family, model = untrained(tiny.job(tmp_path, case, settings))
    return family, model, replace(read_manifest(tmp_path / "train.jsonl")[0], target="a bc")


def prompt_of(family, utterance):
    inputs = family.collate([utterance], [noise(1600)])
    return "".join(family.tokenizer.convert_ids_to_tokens(inputs["tokens"][0, : inputs["decoding_starts"][0]].tolist()))


def reference_inputs(folder, family, wave):
    """Returns what the model's processor makes of a request to transcribe English, and the tokens' input name."""
    if folder.name == "canary":
        processor = transformers.AutoProcessor.from_pretrained(folder)
        return processor.apply_transcription_request(wave, "en", punctuation=False), "decoder_input_ids"
    if folder.name == "qwen3-asr":
        return transformers.AutoProcessor.from_pretrained(folder).apply_transcription_request(wave, "en"), "input_ids"
    features = family.description.extractor([wave])["input_features"]  # Granite's processor needs torchaudio
    audio_tokens = "<|audio|>" * (-(-features.shape[1] // 15) * 3)
    return {"input_features": features, **family.tokenizer(f"U:{audio_tokens}: A:", return_tensors="pt")}, "input_ids"


@pytest.mark.parametrize("case", CASES)
def test_the_loss_is_that_of_transformers_on_the_answer_alone(tmp_path, tiny, case):
    family, model, utterance = started(tmp_path, tiny, case, language="en")
    folder = tiny[CASES[case]]
    reference = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder, dtype=torch.float32)
    logit_counts = []
    model.head.register_forward_hook(lambda _, __, logits: logit_counts.append(logits.shape[:-1].numel()))
    for wave in map(noise, LENGTHS[1:]):
        inputs, name = reference_inputs(folder, family, wave)
        answer = family.tokenizer.encode("a bc" + family.tokenizer.eos_token, add_special_tokens=False)
        tokens = torch.cat([inputs[name], torch.tensor([answer])], dim=1)
        scored = len(answer) + (3 if case == "qwen3-asr" else 0)  # its answer starts "language English<asr_text>"
        masks = {"attention_mask": torch.ones_like(tokens)} if name == "input_ids" else {}
        logits = reference(**{**inputs, name: tokens, **masks}).logits[0]
        expected = torch.nn.functional.cross_entropy(logits[-scored - 1 : -1], tokens[0, -scored:], reduction="sum")

        ours = family.collate([utterance], [wave])
        torch.testing.assert_close(model(**ours).loss, expected, rtol=1e-5, atol=1e-4)
        assert family.count(ours) == scored == logit_counts[-1]


@pytest.mark.parametrize("case", CASES)
def test_a_batch_decodes_and_scores_as_its_rows_do_alone(tmp_path, tiny, case, uncut_loops, monkeypatch):
    monkeypatch.setattr("accel_asr.models.pretrained.search.token_limit", lambda seconds: 6)
    family, model, utterance = started(tmp_path, tiny, case, language="en")
    folder = tiny[CASES[case]]
    reference = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder, dtype=torch.float32)
    waves = list(map(noise, LENGTHS))
    for method, beams in (("greedy", 1), ("beam", 3)):
        batch = family.collate([utterance] * len(waves), waves)
        with torch.no_grad():
            hypotheses = family.decode(model, batch, BeamSection(method=method, beam=3))
        texts = [getattr(hypothesis, "text", hypothesis) for hypothesis in hypotheses]
        for wave, text in zip(waves[1:], texts[1:], strict=True):
            inputs, name = reference_inputs(folder, family, wave)
            ends = family.generation_config().eos_token_id
            tokens = reference.generate(**inputs, max_new_tokens=6, num_beams=beams, eos_token_id=ends)
            expected = family.tokenizer.decode(tokens[0, inputs[name].shape[1] :], skip_special_tokens=True)
            assert text == " ".join(expected.split("<asr_text>", 1)[-1].split())
        assert any(texts)
    alone = sum(model(**family.collate([utterance], [wave])).loss for wave in waves)
    torch.testing.assert_close(model(**batch).loss, alone, rtol=1e-5, atol=1e-3)


def test_canarys_prompt_follows_the_row_the_job_and_the_text(tmp_path, tiny):
    family, _, row = started(tmp_path, tiny, "seq2seq", language="German")
    assert prompt_of(family, row) == "<|startofcontext|><|de|><|de|><|nopnc|>"
    assert "<|fr|><|fr|>" in prompt_of(family, replace(row, language="fra"))
    assert "<|fr|><|en|>" in prompt_of(family, replace(row, extra={"source_lang": "fr", "target_lang": "en"}))
    edit_rows(tmp_path / "train.jsonl", lambda rows: [{**row, "target": f"{row['target']}."} for row in rows])
    assert prompt_of(started(tmp_path, tiny, "seq2seq", target_language="fr")[0], row).endswith("<|en|><|fr|><|pnc|>")
    assert prompt_of(started(tmp_path, tiny, "seq2seq", punctuation=False)[0], row).endswith("<|nopnc|>")


def test_canary_warns_of_an_unknown_language_and_names_a_row_that_it_cannot_prompt(tmp_path, tiny):
    job = tiny.job(tmp_path, "seq2seq", {"model.language": None})
    assert not command("transcribe", tiny["canary"], "valid/0.wav", "--set", "model.language=de").err
    assert 'not know the language "ja"' in command("transcribe", tiny["canary"], "valid/0.wav", *JAPANESE).err
    edit_rows(tmp_path / "valid.jsonl", lambda rows: rows[2].update(target_lang="xx"))
    assert 'valid.jsonl:3: valid/2.wav: the model has no language "xx"' in refused(
        "evaluate", tiny["canary"], "valid.jsonl"
    )
    edit_rows(tmp_path / "valid.jsonl", lambda rows: rows[:2])
    edit_rows(tmp_path / "train.jsonl", lambda rows: [{**rows[0], "lang": "de"}, {**rows[1], "lang": "fr"}, *rows[2:]])
    assert 'train.jsonl:3: train/2.wav has no "language"' in refused("train", job)


def hearing(family, monkeypatch, *languages):
    """Makes the decoder expect each of the languages in turn. For None, it expects all of them alike."""
    heard = itertools.cycle(languages)

    def next_token_logits(network, encoded, prefix):
        logits = torch.zeros(len(encoded.last_hidden_state), len(family.tokenizer))
        for row in logits:
            if code := next(heard):
                row[family.tokenizer.convert_tokens_to_ids(f"<|{code}|>")] = 9
        return logits

    monkeypatch.setattr(Network, "next_token_logits", next_token_logits)


def test_canary_guesses_the_language_from_the_logits_of_transformers(tmp_path, tiny):
    family, model, _ = started(tmp_path, tiny, "seq2seq")
    reference = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tiny["canary"], dtype=torch.float32)
    codes = ["en", "de", "fr"]
    tokens = [family.tokenizer.convert_tokens_to_ids(f"<|{code}|>") for code in codes]
    waves = list(map(noise, LENGTHS[1:]))
    guesses = family._create_detector(codes).guess(model, model.encode(family.collate_features(waves)))
    for wave, guess in zip(waves, guesses, strict=True):
        logits = reference(**reference_inputs(tiny["canary"], family, wave)[0]).logits[0, 0]  # after <|startofcontext|>
        probability, best = logits[tokens].softmax(-1).max(-1)
        assert guess == (codes[best], pytest.approx(probability.item(), abs=1e-4))


def test_canary_prompts_a_row_of_unknown_language_with_the_one_that_it_hears(tmp_path, tiny, monkeypatch):
    _, model, row = started(tmp_path, tiny, "seq2seq")
    with contextlib.closing(Ranks()) as ranks:
        family = open_model(str(tiny["canary"]), [], ranks).family
    hearing(family, monkeypatch, "de", None, "de", "de")
    rows = [row, row, replace(row, language="fr"), replace(row, extra={"target_lang": "en"})]
    inputs = family.collate(rows, [noise(1600)] * 4)
    family.decode(model, inputs, BeamSection())
    prompted = ["".join(family.tokenizer.convert_ids_to_tokens(tokens[1:3])) for tokens in inputs["tokens"].tolist()]
    assert prompted == ["<|de|><|de|>", "<|en|><|en|>", "<|fr|><|fr|>", "<|de|><|en|>"]


def test_canary_settles_the_language_of_training_data_that_names_none(tmp_path, tiny, monkeypatch):
    family, _, _ = started(tmp_path, tiny, "seq2seq")
    init = ("init", "train.jsonl", "--pretrained", tiny["canary"], "-o")
    hearing(family, monkeypatch, "de", None)
    command(*init, "new.toml")
    assert 'language = "de"  # Canary heard de in 6 of 6 clips' in (tmp_path / "new.toml").read_text()
    hearing(family, monkeypatch, "de", "de", "fr")
    assert "The clips disagree" in refused(*init, "mixed.toml")
    voted, _, row = started(tmp_path, tiny, "seq2seq", language=None)
    assert "<|de|><|de|>" in prompt_of(voted, row) and "Every row is trained as de" in " ".join(voted.notes())
    hearing(family, monkeypatch, "de", "fr")
    assert "de in 6 and fr in 6" in refused("train", tiny.job(tmp_path, "seq2seq", {"model.language": None}))


def test_an_export_is_prompted_as_its_run_was(tmp_path, tiny):
    job = tiny.job(tmp_path, "seq2seq", {"model.language": "de", "data.valid": None})
    edit_rows(tmp_path / "train.jsonl", lambda rows: [{**row, "target_lang": "fr"} for row in rows])
    assert "translation into fr" in command("train", job).out
    command("export", "run", "-o", "out")
    expected = "<|startofcontext|><|de|><|fr|><|nopnc|>"
    assert trained(tmp_path / "out")[0].write_prompt(None).text == expected and expected in card_code(tmp_path / "out")


def test_a_transcript_that_does_not_fit_is_left_out_but_still_scored(tmp_path, tiny):
    job = tiny.job(tmp_path, "seq2seq", {"train.valid_at_start": False})
    edit_rows(tmp_path / "train.jsonl", lambda rows: rows[0].update(target="d" * 70) or rows[1].update(target="z"))
    edit_rows(tmp_path / "valid.jsonl", lambda rows: rows[0].update(target="d" * 70))
    out = command("train", job).out
    assert "1 with more than the 64 tokens" in out and "1 with characters outside the model's vocabulary" in out
    assert json.loads(command("evaluate", "run", "valid.jsonl", "--json").out)["utterances"] == 7


def test_qwen_is_told_a_known_language_and_the_context_and_otherwise_names_the_language(tmp_path, tiny):
    family, model, row = started(tmp_path, tiny, "qwen3-asr", prompt="Ada")
    assert prompt_of(family, row).startswith("<|im_start|>s:Ada<|im_end|>") and prompt_of(family, row).endswith("a:")
    assert prompt_of(family, replace(row, language="cmn")).endswith("a:language Chinese<asr_text>")
    inputs = family.collate([row], [noise(1600)])
    assert family.tokenizer.decode(inputs["targets"]) == "language None<asr_text>a bc<|im_end|>"
    model.generate = lambda *_: [family.tokenizer.encode("language English<asr_text>a bc<|endoftext|>d")]
    assert family.decode(model, inputs, BeamSection()) == ["a bc"]
    assert {code: english_name(code) for code in LANGUAGE_CODE_TO_NAME} == LANGUAGE_CODE_TO_NAME
    assert english_name("tl") == "Filipino" and "model.language gives it" in family.notes()[-1]


def test_qwens_own_layout_is_refused_with_the_one_to_take(tmp_path, tiny):
    config = shutil.copytree(tiny["qwen3-asr"], tmp_path / "original") / "config.json"
    config.write_text(json.dumps({"model_type": "qwen3_asr", "thinker_config": {}}))
    assert 'ends in "-hf"' in refused("transcribe", "./original", "any.wav")


def test_text_that_spells_the_audio_token_is_only_text(tmp_path, tiny):
    family, model, row = started(tmp_path, tiny, "granite-llm")
    inputs = family.collate([replace(row, target="a <|audio|> <|end|>")], [noise(1600)])
    assert len(inputs["targets"]) == len("a <|audio|> <|end|>") + 1 and model(**inputs).loss.isfinite()
    warning = command("transcribe", tiny["granite-llm"], "valid/0.wav", "--set", "model.language=de").err
    assert "model.language has no effect" in warning


@pytest.mark.parametrize(
    ("case", "freeze", "adapted", "whole"),
    [
        ("seq2seq-lora", [], {"encoder", "decoder"}, set()),
        ("seq2seq-lora", ["encoder.*"], {"decoder"}, set()),
        ("qwen3-asr-lora", [], {"llm"}, {"projector"}),
        ("qwen3-asr-lora", ["llm"], {"encoder"}, {"projector"}),
        ("granite-llm-lora", [], {"llm", "encoder"}, {"projector"}),
    ],
)
def test_lora_trains_adapters_and_the_projector_and_all_get_a_gradient(tmp_path, tiny, case, freeze, adapted, whole):
    family, model, row = started(tmp_path, tiny, case, freeze=freeze)
    model.train()(**family.collate([row], [noise(9000)])).loss.backward()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert {name.split(".")[0] for name in trained if ".lora_" in name} == adapted
    assert {name.split(".")[0] for name in trained if ".lora_" not in name} == whole
    assert all(parameter.grad is not None for parameter in trained.values())


def test_canary_learns_digits_with_the_spaces_that_the_transcript_has(tmp_path, tiny):
    family, _, utterance = started(tmp_path, tiny, "seq2seq", language="en")
    targets = family.collate([replace(utterance, target="a 11 b1c 1.")], [noise(1600)])["targets"]
    assert family.tokenizer.decode(targets, skip_special_tokens=True) == "a 11 b1c 1."
