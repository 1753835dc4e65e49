"""Hotwords and a language model, as a user gives them to the commands."""

import json
from unittest import mock

import pytest
import transformers

from accel_asr.models.whisper.network import Network
from scripts.arpa import write_arpa
from tests.models.support import transcripts
from tests.support import command, events, refused, sets, write_job

FILES = ["valid/0.wav"]
STRONG = {"decode.hotword_weight": 30}


def evaluate(model, settings):
    return json.loads(command("evaluate", model, "valid.jsonl", "--json", *sets(settings)).out)


@pytest.mark.parametrize("name", ["conformer", "wav2vec2", "parakeet", "granite-ctc", "tdt", "rnnt"])
def test_each_search_follows_hotwords_and_a_language_model(tmp_path, tiny, finished, name):
    pytest.importorskip("kenlm")
    model = finished if name == "conformer" else tiny[name]
    (tmp_path / "names.txt").write_text("Decade\n")
    lm = write_arpa(["bead"] * 99, tmp_path / "lm.arpa")
    hotwords = sets({"decode.hotwords": "names.txt", **STRONG})
    (plain,), (favoured,) = transcripts(model, FILES), transcripts(model, FILES, *hotwords)
    assert "decade" in favoured.lower().split() and "decade" not in plain.lower()
    (with_lm,) = transcripts(model, FILES, *sets({"decode.lm": lm, "decode.lm_weight": 20, "decode.word_bonus": 20}))
    assert set(with_lm.lower().split()) == {"bead"}
    timed = json.loads(command("transcribe", model, *FILES, "--json", "--words", *hotwords).out)
    assert [word["word"] for word in timed["words"]] == favoured.split()


def test_evaluate_gives_the_recall_and_the_false_alarms(tmp_path, finished):
    references = [json.loads(line)["target"].split() for line in (tmp_path / "valid.jsonl").read_text().splitlines()]
    hotword = max((word for words in references for word in words), key=len)
    settings = {"decode.hotwords": [hotword], **STRONG}
    scores = evaluate(finished, settings)
    assert scores["hotwords_spoken"] == sum(words.count(hotword) for words in references)
    assert (scores["hotword_recall"], scores["decoder"]) == (100, "rescore+hotwords") and scores["hotword_false_alarms"]
    assert "Hotwords: 100.0% recall of" in command("evaluate", finished, "valid.jsonl", *sets(settings)).out
    unweighted, plain = evaluate(finished, {**settings, "decode.hotword_weight": 0}), evaluate(finished, {})
    assert unweighted["cer"] == plain["cer"] and unweighted["hotword_recall"] < 100 and "hotword_recall" not in plain


def test_a_job_tests_with_its_hotwords_and_validates_without(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    names = tmp_path / "project/names.txt"
    settings = {"decode.hotwords": "names.txt", "data.test": "valid.jsonl", "train.epochs": 1, "decode.lm_weight": 2}
    job, run = write_job(tmp_path / "project", settings | STRONG), tmp_path / "project/run"
    names.write_text("decade\nzoo\n")
    assert 'names.txt:2: the model cannot write "zoo"' in refused("train", job)
    names.write_text("decade\n")
    assert "decode.lm_weight has no effect without decode.lm" in command("train", job).text
    assert [events(run, event)[-1]["decoder"] for event in ("valid", "test")] == ["greedy", "rescore+hotwords"]
    files = ["project/valid/0.wav"]
    assert "decade" in transcripts(run, files)[0]
    names.unlink()
    assert "not validated" not in command("average-best", run).text
    assert "names.txt: cannot read decode.hotwords" in refused("transcribe", run, *files)
    assert "decade" not in transcripts(run, files, "--set", "decode.hotwords=")[0]


def test_whisper_reads_the_hotwords_as_its_prompt(tmp_path, tiny, finished):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny["whisper"])
    settings = {"model.language": "de", "decode.hotwords": ["Ada", "Zoë Day"]}
    with mock.patch.object(Network, "generate", autospec=True, side_effect=Network.generate) as generate:
        with_prompt = evaluate(tiny["whisper"], settings)
    prefix = tokenizer.decode(generate.call_args.args[2][0])
    assert prefix == "<|startofprev|> Ada, Zoë Day.<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    assert with_prompt["loss"] == evaluate(tiny["whisper"], {"model.language": "de"})["loss"]

    (tmp_path / "many.txt").write_text("\n".join(f"name{number:03}" for number in range(99)))
    message = refused("transcribe", tiny["whisper"], *FILES, "--set", "decode.hotwords=many.txt")
    assert "many.txt:25: Whisper's prompt holds 224 tokens, so only the first 24 of the 99 hotwords fit" in message
    assert "has a '|'" in refused("transcribe", tiny["whisper"], *FILES, "--set", 'decode.hotwords=["<|de|>"]')
    assert 'no key "lm"' in refused("transcribe", tiny["whisper"], *FILES, "--set", "decode.lm=lm.arpa")


def test_hotwords_that_nothing_would_read_are_refused(tmp_path, tiny):
    hotwords = {"decode.hotwords": ["bad"]}
    assert "needs a CTC head" in refused("train", write_job(tmp_path, {"model.ctc_weight": 0.0}), *sets(hotwords))
    message = refused("transcribe", tiny["wav2vec2"], *FILES, *sets({**hotwords, "decode.method": "greedy"}))
    assert 'decode.hotwords has no effect with decode.method = "greedy". Set that to "beam"' in message
    assert "one phrase a line, or a list" in refused("transcribe", tiny["tdt"], *FILES, "--set", "decode.hotwords=[1]")
