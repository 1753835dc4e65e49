"""The transducer family: its loss on a whole model, its vocabularies, its frozen parts and its exports."""

import json
import pickle
import shutil

import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file

import accel_asr
from accel_asr.data.manifests import read_manifest
from accel_asr.data.utterance import Utterance
from tests.hubs import hub_on_loopback
from tests.launching import DIRECTLY, Process
from tests.models.support import inputs_of, trained, transcripts, untrained
from tests.support import (
    assert_identical,
    checkpoints,
    command,
    edit_rows,
    events,
    losses,
    refused,
    sets,
    state,
    tensors,
)

BRIEF = {"train.epochs": None, "train.steps": 2, "data.valid": None}


def job_with_texts(tmp_path, tiny, texts, settings=None, case="tdt"):
    job = tiny.job(tmp_path, case, {**BRIEF, **(settings or {})})
    new_texts = dict(enumerate(texts))
    edit_rows(
        tmp_path / "train.jsonl",
        lambda rows: [row | {"target": new_texts.get(n, row["target"])} for n, row in enumerate(rows)],
    )
    return job


def test_the_loss_and_every_gradient_are_those_of_transformers_model(tmp_path, tiny):
    family, model = untrained(tiny.job(tmp_path, "tdt"))
    utterances = read_manifest(tmp_path / "train.jsonl")[:4]
    loss = model(**inputs_of(family, utterances)).loss
    reference = transformers.AutoModelForTDT.from_pretrained(tiny["tdt"])
    waves = [soundfile.read(utterance.path, dtype="float32")[0] for utterance in utterances]
    inputs = transformers.AutoProcessor.from_pretrained(tiny["tdt"])(waves, [row.target for row in utterances], 16_000)
    expected = reference(**inputs, reduction="sum").loss
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = ({name: one.grad for name, one in each.named_parameters()} for each in (model, reference))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def test_digits_other_scripts_and_the_names_of_special_tokens_are_learnt_as_written(tmp_path, tiny):
    texts = ["a 11 b1c", "a <blank> b", "<pad>", "น้ำ", "你好\uff0c世界", "a²"]
    family, _ = untrained(job_with_texts(tmp_path, tiny, texts))
    vocabulary = pickle.loads(pickle.dumps(family.vocabulary))  # as a loader worker gets it
    assert [vocabulary.tokenizer.decode(vocabulary.encode(text), group_tokens=False) for text in texts] == texts
    assert not {vocabulary.layout.blank, vocabulary.layout.padding} & set(vocabulary.encode(" ".join(texts)))


@pytest.mark.parametrize("case", ["tdt", "rnnt"])
def test_extending_moves_the_blank_and_the_durations_and_changes_no_transcript(tmp_path, tiny, case):
    job = job_with_texts(tmp_path, tiny, ["aéb 我"], {"optim.lr": 0.0}, case)
    assert "the model's own, and 'é', '我'" in command("train", job).out
    command("export", "run", "-o", "out")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (tiny[case], "out"))
    blank = json.loads((tiny[case] / "config.json").read_text())["blank_token_id"]
    for name in ("joint.head.weight", "joint.head.bias", "decoder.embedding.weight"):
        assert torch.equal(torch.cat([after[name][:blank], after[name][blank + 2 :]]), before[name])
    processor = transformers.AutoProcessor.from_pretrained("out")
    assert processor.blank_token_id == transformers.AutoConfig.from_pretrained("out").blank_token_id == blank + 2
    assert processor.tokenizer.tokenize("aéb 我") == ["▁a", "é", "b", "▁", "我"]

    files = [f"valid/{number}.wav" for number in range(7)]
    ours = transcripts("run", files)
    assert any(ours) and transcripts(tiny[case], files) == ours
    # transformers decodes the export in one padded batch.
    inputs = processor([soundfile.read(file, dtype="float32")[0] for file in files], sampling_rate=16_000)
    tokens = transformers.AutoModel.from_pretrained("out").generate(**inputs, max_new_tokens=999).sequences
    assert [" ".join(text.split()) for text in processor.batch_decode(tokens, skip_special_tokens=True)] == ours


def test_a_new_vocabulary_keeps_the_rows_of_the_blank_the_durations_and_shared_tokens(tmp_path, tiny):
    job = job_with_texts(tmp_path, tiny, ["Жук жук", "жук"], {"model.vocabulary": "new", "model.vocabulary_size": 20})
    family, model = untrained(job)
    tokenizer, old_tokenizer = family.vocabulary.tokenizer, transformers.AutoTokenizer.from_pretrained(tiny["tdt"])
    assert len(tokenizer) == 20 and family.config.blank_token_id == 19
    assert tokenizer.decode(family.vocabulary.encode("Жук abc"), group_tokens=False) == "Жук abc"
    new_rows, old_rows = (each.convert_tokens_to_ids(["c", "▁", "<blank>"]) for each in (tokenizer, old_tokenizer))
    old_head = load_file(tiny["tdt"] / "model.safetensors")["joint.head.weight"]
    durations = list(range(-5, 0))
    assert torch.equal(model.joint.head.weight[new_rows + durations], old_head[old_rows + durations])
    assert untrained(job)[0].vocabulary.tokenizer.get_vocab() == tokenizer.get_vocab()


def test_a_model_without_a_tokenizer_gets_a_new_vocabulary_but_cannot_transcribe(tmp_path, tiny):
    shutil.copytree(tiny["rnnt"], "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    job = tiny.job(tmp_path, "rnnt", {**BRIEF, "model.pretrained": "./bare"})
    assert "tokens, new" in command("train", job).out
    assert "has no tokenizer.json" in refused("transcribe", "./bare", "valid/0.wav")


def test_a_tokenizer_that_lacks_the_blank_gets_one_for_the_export(tmp_path, tiny):
    path = shutil.copytree(tiny["rnnt"], tmp_path / "edited") / "tokenizer.json"
    definition = json.loads(path.read_text())
    assert definition["added_tokens"].pop()["content"] == "<blank>"
    path.write_text(json.dumps(definition))
    command("train", job_with_texts(tmp_path, tiny, ["é"], {"model.pretrained": "./edited"}, "rnnt"))
    command("export", "run", "-o", "out")
    blank = transformers.AutoConfig.from_pretrained("out").blank_token_id
    assert transformers.AutoProcessor.from_pretrained("out").decode([2, blank, 2], skip_special_tokens=True) == "aa"


def test_a_nemo_file_is_refused_by_its_name(tmp_path, tiny):
    job = tiny.job(tmp_path, "tdt", {"model.pretrained": "model.nemo"})
    (tmp_path / "model.nemo").touch()
    init = ("init", "train.jsonl", "--pretrained", "model.nemo", "-o", "new.toml")
    for arguments in [("train", job), ("transcribe", "model.nemo", "valid/0.wav"), init]:
        assert "is in NeMo's format, which is not read" in refused(*arguments)


def test_rows_that_cannot_be_learnt_are_named_and_empty_ones_train(tmp_path, tiny):
    family, _ = untrained(tiny.job(tmp_path, "tdt", {"model.vocabulary": "keep"}))
    problem = family.problem(Utterance(key="a", source="a.wav", target="aé"), 1.0)
    assert "outside the vocabulary" in problem.reason and problem.detail == '"é"'
    assert "more text" in family.problem(Utterance(key="a", source="a.wav", target="a " * 40), 0.1).reason
    command("train", job_with_texts(tmp_path, tiny, ["a", *[""] * 21]))
    assert all(0 < loss < 100 for loss in losses(tmp_path / "run"))


def test_frozen_layers_are_left_out_and_new_rows_are_not_fetched_from_the_hub(tmp_path, tiny, monkeypatch):
    frozen = ["encoder.subsampling", "encoder.layers.0", "decoder"]
    with hub_on_loopback(tmp_path, monkeypatch) as hub:
        hub.publish(tiny["tdt"])
        command(
            "train", job_with_texts(tmp_path, tiny, ["é"], {"model.pretrained": "acme/model", "model.freeze": frozen})
        )
        _, model = trained(tmp_path / "run")
    assert not any(name.startswith(tuple(frozen)) for name in tensors(tmp_path / "run"))
    excluded = state(checkpoints(tmp_path / "run")[-1])["excluded"]
    assert set(excluded["keys"]) - set(excluded["pinned"]) == {"decoder.embedding.weight"}
    name = "decoder.lstm.weight_hh_l0"
    assert torch.equal(model.get_parameter(name), load_file(tiny["tdt"] / "model.safetensors")[name])


def test_a_warm_start_inherits_the_vocabulary_unless_its_layers_are_excluded(tmp_path, tiny):
    job = job_with_texts(tmp_path, tiny, ["é"])
    command("train", job)
    second = {"output_dir": "second", "model.init_from": checkpoints(tmp_path / "run")[-1], "model.vocabulary": "new"}
    assert '["decoder.embedding", "joint.head"]' in refused("train", job, *sets(second))
    second["model.init_exclude"] = ["decoder.embedding", "joint.head"]
    assert "tokens, new" in command("train", job, *sets(second)).out


@pytest.mark.parametrize(
    ("settings", "config", "expected"),
    [
        ({"model.freeze": ["joint"]}, {}, "could never write its new tokens"),
        ({"model.pretrained": "parakeet"}, {}, 'Try model.family = "ctc"'),
        ({}, {"durations": [1, 2, 3, 4, 5]}, "must start with 0 and 1"),
        ({}, {"blank_token_id": 99}, "must be below its vocab_size"),
    ],
)
def test_a_job_that_cannot_work_is_refused(tmp_path, tiny, settings, config, expected):
    path = shutil.copytree(tiny["tdt"], tmp_path / "edited") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    assert expected in refused(
        "train", job_with_texts(tmp_path, tiny, ["é"], {"model.pretrained": "./edited", **settings})
    )


@pytest.mark.parametrize("method", ["greedy", "beam"])
def test_python_gets_words_with_times_and_confidence(tmp_path, tiny, method):
    tiny.job(tmp_path, "tdt")
    transcript = accel_asr.load_model(tiny["rnnt"], {"decode.method": method}).transcribe("valid/1.wav")
    assert transcript.words and [word.word for word in transcript.words] == transcript.text.split()
    seconds = soundfile.info("valid/1.wav").duration
    assert all(0 <= word.start < word.end <= seconds + 1e-3 and 0 < word.confidence <= 1 for word in transcript.words)


@pytest.mark.parametrize("case", ["tdt-lora", pytest.param("rnnt", marks=pytest.mark.matrix)])
def test_a_killed_process_resumes_bit_for_bit(tmp_path, tiny, case):
    job = tiny.job(tmp_path, case, {"train.epochs": 6, "train.valid_at_start": False, "checkpoint.average_best": 0})
    with Process([*DIRECTLY, "train", job], tmp_path) as process:
        process.until(lambda: any((tmp_path / "run/checkpoints").glob("step-????????")))
        process.popen.kill()
        assert process.wait() == -9
    command("resume", "--ckpt", "run")
    command("train", job, "--set", "output_dir=unbroken")
    assert 0 < events(tmp_path / "run", "start")[-1]["step"] < 24
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
