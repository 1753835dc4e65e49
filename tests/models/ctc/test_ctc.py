import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from tests.models.support import inputs_of, untrained
from tests.support import command, edit_rows, events, refused, tensors

KINDS = ["wav2vec2", "hubert", "wavlm", "w2v-bert", "parakeet", "granite-ctc"]


def job_for(tmp_path, tiny, kind, first_text=None, **settings):
    job = tiny.job(tmp_path, "ctc", {"model.pretrained": kind, **{f"model.{k}": v for k, v in settings.items()}})
    if first_text:
        longest = max(read_manifest(tmp_path / "train.jsonl"), key=lambda row: len(row.target)).source
        edit_rows(tmp_path / "train.jsonl", lambda rows: [{"source": longest, "target": first_text}, *rows])
    return job


@pytest.mark.parametrize("kind", KINDS)
def test_padding_changes_no_result_and_the_frames_are_counted_right(tmp_path, tiny, kind):
    family, model = untrained(job_for(tmp_path, tiny, kind))
    (utterance, *_), random = read_manifest(tmp_path / "train.jsonl"), np.random.default_rng(0)
    waves = [random.normal(0, 0.1, size).astype(np.float32) for size in (0, 30, *random.integers(1600, 40_000, 8))]
    inputs = family.collate([utterance] * len(waves), waves)
    together = model.log_probs(**inputs)
    for wave, row, frames in zip(waves, together, inputs["frames"], strict=True):
        alone = model.log_probs(**family.collate([utterance], [wave]))[0]
        assert len(alone) - frames in ((0,) if kind in KINDS[:3] else (0, 1))  # their extractors pad by a frame
        torch.testing.assert_close(row[:frames], alone[:frames], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["wav2vec2", "parakeet"])
def test_the_loss_is_that_of_transformers(tmp_path, tiny, kind):
    family, model = untrained(job_for(tmp_path, tiny, kind))
    utterance = replace(read_manifest(tmp_path / "train.jsonl")[0], target="a bc")
    reference = transformers.AutoModelForCTC.from_pretrained(tiny[kind], ctc_loss_reduction="sum")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tiny[kind])
    text = utterance.target.upper() if kind == "wav2vec2" else utterance.target
    labels = transformers.AutoTokenizer.from_pretrained(tiny[kind])(text, return_tensors="pt").input_ids
    features = extractor(audio_io.load(utterance, 16_000), sampling_rate=16_000, return_tensors="pt")
    torch.testing.assert_close(model(**inputs_of(family, [utterance])).loss, reference(**features, labels=labels).loss)


@pytest.mark.parametrize("kind", ["wav2vec2", "parakeet"])
@pytest.mark.parametrize("choice", ["keep", "extend"])
def test_another_letter_case_is_no_unknown_token(tmp_path, tiny, kind, choice):
    family, _ = untrained(job_for(tmp_path, tiny, kind, "Ab CD", vocabulary=choice))
    tokens = family.vocabulary.encode("Ab CD")
    assert family.vocabulary.detokenize(tokens).lower() == "ab cd" and not family.vocabulary.head.added_characters


def test_a_case_that_was_insisted_on_is_reported(tmp_path, tiny):
    job = job_for(tmp_path, tiny, "wav2vec2", vocabulary="keep", text_case="keep")
    assert "characters outside the vocabulary" in refused("train", job)


@pytest.mark.parametrize("kind", ["wav2vec2", "parakeet", "granite-ctc"])
def test_an_extended_vocabulary_keeps_every_trained_row(tmp_path, tiny, kind):
    _, before = untrained(job_for(tmp_path, tiny, kind))
    family, model = untrained(job_for(tmp_path, tiny, kind, "aéb 我c"))
    rows = len(before.ctc.weight)
    assert len(model.ctc.weight) == rows + 2 and model.blank == before.blank
    torch.testing.assert_close(model.ctc.weight[:rows], before.ctc.weight, rtol=0, atol=0)
    torch.testing.assert_close(model.ctc.bias[:rows], before.ctc.bias, rtol=0, atol=0)
    original = transformers.AutoTokenizer.from_pretrained(tiny[kind]).get_vocab()
    assert family.vocabulary.tokenizer.get_vocab().items() >= original.items()
    assert family.vocabulary.detokenize(family.vocabulary.encode("ae\u0301b 我c")) == "aéb 我c"


@pytest.mark.parametrize(("kind", "choice"), [("wav2vec2", "auto"), ("parakeet", "auto"), ("parakeet", "new")])
def test_characters_that_depend_on_their_neighbours_get_their_tokens(tmp_path, tiny, kind, choice):
    text = "ae\u0301 be\u0300 o\u0301 ΟΔΟΣ"  # accents as macOS stores them, and a sigma that ends a word
    case = "upper" if kind == "wav2vec2" else "lower"
    family, _ = untrained(job_for(tmp_path, tiny, kind, text, vocabulary=choice, text_case=case))
    expected = getattr("aé bè ó ΟΔΟΣ", case)()
    assert family.vocabulary.detokenize(family.vocabulary.encode(text)) == expected


@pytest.mark.parametrize("text", ["a 1b 1", "น้ำ a²", "你\uff0c好", "a <pad> b"])
def test_subwords_learn_digits_other_scripts_and_the_names_of_special_tokens_as_written(tmp_path, tiny, text):
    folder = shutil.copytree(tiny["parakeet"], tmp_path / "edited")
    definition = json.loads((folder / "tokenizer.json").read_text().replace('"e"', '"1"'))
    # As in NVIDIA's tokenizers, characters are replaced, and a digit is both a subword and an added token.
    definition["normalizer"] = {"type": "NFKC"}
    digit = {"id": definition["model"]["vocab"]["1"], "content": "1", "special": False}
    definition["added_tokens"].append(definition["added_tokens"][0] | digit)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    family, _ = untrained(job_for(tmp_path, tiny, "./edited", text))
    vocabulary = pickle.loads(pickle.dumps(family.vocabulary))  # as a loader worker gets it
    assert vocabulary.detokenize(vocabulary.encode(text)) == text


def test_a_kept_vocabulary_names_what_it_leaves_out(tmp_path, tiny):
    out = command("train", job_for(tmp_path, tiny, "wav2vec2", "az", vocabulary="keep")).out
    assert "1 with characters outside the vocabulary" in out and "train.jsonl:1" in out and '"Z"' in out


@pytest.mark.parametrize(("kind", "choice"), [("w2v-bert", "auto"), ("parakeet", "new"), ("granite-ctc", "new")])
def test_a_new_vocabulary_is_the_texts_characters(tmp_path, tiny, kind, choice):
    command("train", job_for(tmp_path, tiny, kind, "aZ", vocabulary=choice))
    head = "encoder.out.weight" if kind == "granite-ctc" else "ctc.weight"
    assert len(tensors(tmp_path / "run")[head]) == len(["<pad>", "<unk>", "|", *"Zabcde"])
    assert "has no CTC head" in refused("transcribe", tiny["w2v-bert"], "valid/0.wav")


def test_batch_statistics_stay_fixed(tmp_path, tiny):
    command("train", job_for(tmp_path, tiny, "parakeet"))
    saved, first = tensors(tmp_path / "run"), tensors(tiny["parakeet"])
    names = [name for name in saved if "running_" in name]
    assert names and all(torch.equal(saved[name], first[name]) for name in names)
    assert not torch.equal(saved["encoder.layers.0.conv.norm.weight"], first["encoder.layers.0.conv.norm.weight"])


def test_a_pretrained_model_scores_as_the_first_validation_does(tmp_path, tiny):
    command("train", job_for(tmp_path, tiny, "hubert"))
    scores = json.loads(command("evaluate", tiny["hubert"], "valid.jsonl", "--json").out)
    first = events(tmp_path / "run", "valid")[0]
    assert (scores["loss"], scores["cer"]) == pytest.approx((first["loss"], first["cer"]), rel=1e-5)
