"""MMS has an adapter, a head and a vocabulary for each language."""

import shutil

import pytest
import soundfile
import torch
import transformers

from accel_asr.data.manifests import read_manifest
from accel_asr.models.pretrained.languages import find_codes
from tests.models.support import inputs_of, transcripts, untrained
from tests.support import command, edit_rows, refused, tensors

ALL_BUT_THE_ADAPTER = ["*.attention", "*.feed_forward", "*layer_norm", "*.feature_projection", "*.pos_conv_embed"]


def name_languages(manifest, *languages):
    edit_rows(manifest, lambda rows: [{**row, "language": languages[n % len(languages)]} for n, row in enumerate(rows)])


@pytest.mark.parametrize(("language", "code"), [("French", "fra"), (None, "eng")])
def test_the_outputs_are_those_of_transformers_with_that_adapter(tmp_path, tiny, language, code):
    family, model = untrained(tiny.job(tmp_path, "mms", {"model.language": language}))
    utterance = read_manifest(tmp_path / "train.jsonl")[0]
    processor = transformers.AutoProcessor.from_pretrained(tiny["mms"])
    processor.tokenizer.set_target_lang(code)
    reference = transformers.AutoModelForCTC.from_pretrained(tiny["mms"])
    reference.load_adapter(code)
    wave = soundfile.read(utterance.source, dtype="float32")[0]
    logits = reference(**processor(wave, sampling_rate=16_000, return_tensors="pt")).logits
    torch.testing.assert_close(model.log_probs(**inputs_of(family, [utterance])), logits.log_softmax(-1))
    assert family.vocabulary.encode("ab ed") == processor.tokenizer("ab ed").input_ids
    assert f"language adapter: {code}; model.language chooses it" in family.notes()


def test_the_rows_choose_the_adapter_which_alone_is_trained_and_exported(tmp_path, tiny):
    job = tiny.job(tmp_path, "mms", {"model.language": None, "model.freeze": ALL_BUT_THE_ADAPTER})
    name_languages(tmp_path / "train.jsonl", "fr", "fr-CA")
    assert "language adapter: fra" in command("train", job).out
    trained = {name.removesuffix(".exp_avg") for name in tensors(tmp_path / "run", "optimizer") if name.endswith("avg")}
    assert len(trained) == 14 and all(".adapter_layer." in name or name.startswith("ctc.") for name in trained)
    command("export", "run/average", "-o", "out")
    assert transcripts("out", ["valid/0.wav"], "--set", "model.language=fr") == transcripts(
        "run/average", ["valid/0.wav"]
    )
    assert "adapter for fra" in refused("transcribe", "run", "valid/0.wav", "--set", "model.language=en")


def test_a_language_that_cannot_be_served_is_explained(tmp_path, tiny):
    job = tiny.job(tmp_path, "mms", {"model.language": None})
    assert "has no adapter for the language" in refused("train", job, "--set", "model.language=de")
    assert "cmn-script_simplified" in refused("train", job, "--set", "model.language=zh")
    name_languages(tmp_path / "valid.jsonl", "fr")
    assert 'valid.jsonl:1: valid/0.wav: the language is "fr"' in refused("evaluate", tiny["mms"], "valid.jsonl")
    command("evaluate", tiny["mms"], "valid.jsonl", "--set", "model.language=fr")
    name_languages(tmp_path / "train.jsonl", "fr", "en")
    assert 'train.jsonl:2: train/1.wav: the language is "en"' in refused("train", job)
    name_languages(tmp_path / "train.jsonl", "de")
    assert "language adapter: eng" in command("train", job, "--set", "model.vocabulary=new").out
    (shutil.copytree(tiny["mms"], tmp_path / "holed") / "adapter.fra.safetensors").unlink()
    assert "has no adapter.fra.safetensors" in refused("evaluate", "holed", "valid.jsonl", "--set", "model.language=fr")


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        *((spelling, ["deu"]) for spelling in ("de", "DEU", "de-AT", "deu_Latn", "German", "Deutsch")),
        ("swh", ["swh"]),
        ("ga-IE", ["gle"]),
        ("sr", ["srp-script_latin", "srp-script_cyrillic"]),
        ("srp-script_latin", ["srp-script_latin"]),
        ("Germn", []),
    ],
)
def test_a_language_is_found_however_it_is_spelt(language, expected):
    assert (
        find_codes(language, ["eng", "deu", "swh", "gaa", "gle", "srp-script_latin", "srp-script_cyrillic"]) == expected
    )
