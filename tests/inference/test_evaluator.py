import json
import shutil

import jiwer
import numpy as np
import pytest
import soundfile

from scripts import tones
from tests.support import command, events, refused, sets, train_a_talker, write_job


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_clip_is_scored_once_whatever_the_batch_size(tmp_path):
    settings = {"data.max_seconds": 0.8, "data.max_left_out": 0.5, "train.epochs": 1}
    train_a_talker(write_job(tmp_path, settings))
    assert any(soundfile.info(path).duration > 0.8 for path in (tmp_path / "valid").iterdir())
    validated, found = events(tmp_path / "run", "valid")[0], []
    for size in ({"data.batch_size": 1}, {"data.batch_size": 4}, {"data.batch_seconds": 100}):
        result = command(
            "evaluate", "run", "valid.jsonl", "--json", "--hyp", "h.jsonl", *sets(size | {"decode.method": "greedy"})
        )
        scores = json.loads(result.out)
        assert scores["utterances"] == validated["utterances"] == 7
        assert (scores["cer"], scores["loss"]) == pytest.approx((validated["cer"], validated["loss"]), rel=1e-5)
        found.append(read_rows(tmp_path / "h.jsonl"))
    assert found[0] == found[1] == found[2] and len({row["hypothesis"] for row in found[0]}) > 1


def test_evaluate_agrees_with_jiwer_the_test_line_and_transcribe(tmp_path):
    train_a_talker(write_job(tmp_path, {"data.test": "valid.jsonl"}))
    finished = tmp_path / "run"
    scores = json.loads(command("evaluate", "run", "valid.jsonl", "--json", "--hyp", "out/h.jsonl").out)
    rows = read_rows(tmp_path / "out/h.jsonl")
    assert [row["key"] for row in rows] == [f"valid-{number}" for number in range(7)]
    references, hypotheses = ([row[name] for row in rows] for name in ("reference", "hypothesis"))
    assert len(set(hypotheses)) > 1
    assert scores["wer"] == pytest.approx(100 * jiwer.wer(references, hypotheses))
    assert scores["cer"] == pytest.approx(100 * jiwer.cer(references, hypotheses))
    assert (
        scores["decoder"],
        scores["normalizer"],
    ) == ("rescore", "basic")
    assert scores["model"] == str(finished / "checkpoints/step-00000024")
    (tested,) = events(finished, "test")
    assert all(tested[name] == scores[name] for name in ("wer", "cer", "loss", "acc"))

    files = [f"valid/{number}.wav" for number in range(7)]
    assert command("transcribe", "run", *files).out.splitlines() == hypotheses
    lines = command("transcribe", "run", *files, "--json").out.splitlines()
    assert [{name: json.loads(line)[name] for name in ("path", "text")} for line in lines] == [
        {"path": p, "text": t} for p, t in zip(files, hypotheses, strict=True)
    ]


def test_a_checkpoint_loads_from_anywhere_without_its_optimizer_or_its_data(tmp_path):
    train_a_talker(write_job(tmp_path, {"train.epochs": 1}))
    finished = tmp_path / "run"
    wanted = command("transcribe", "run/checkpoints/step-00000008", "valid/1.wav").out
    shutil.copytree(finished / "checkpoints/step-00000008", "model", ignore=shutil.ignore_patterns("optimizer*"))
    shutil.rmtree(finished)
    shutil.rmtree("train")
    assert command("transcribe", "model", "valid/1.wav").out == wanted != "\n"


def test_a_run_without_an_average_has_its_best_checkpoint_as_its_result(finished):
    shutil.rmtree(finished / "average")
    best = min(events(finished, "valid"), key=lambda line: (line["wer"], line["loss"]))["step"]
    assert json.loads(command("evaluate", "run", "valid.jsonl", "--json").out)["model"].endswith(f"step-{best:08}")


def test_the_jobs_audio_root_is_not_forced_on_another_corpus(tmp_path):
    command("train", write_job(tmp_path, {"data.audio_root": ".", "train.epochs": 1}))
    other = tones.write_corpus(tmp_path / "other/valid.jsonl", ["abcde", "edcba"])
    losses = [
        json.loads(command("evaluate", "run", other, "--json", *more).out)["loss"]
        for more in ([], ["--set", "data.audio_root=other"], ["--set", "data.audio_root=."])
    ]
    assert losses[0] == losses[1] != losses[2]


def test_named_sets_are_all_scored(tmp_path):
    once = {"train.epochs": 1, "data.allow_overlap": True}
    named = {"first": "valid.jsonl", "second": "train.jsonl"}
    command("train", write_job(tmp_path, {"data.valid": named, "data.test": named, **once}))
    for event in ("valid", "average", "test"):
        assert [(line["set"], line["utterances"]) for line in events(tmp_path / "run", event)] == [
            ("first", 7),
            ("second", 22),
        ]


def test_empty_audio_is_decoded_and_bad_input_is_named(finished, tmp_path):
    soundfile.write("empty.wav", np.zeros(0), 16_000)
    assert len(command("transcribe", "run", "empty.wav", "valid/0.wav").out.splitlines()) == 2
    assert "gone.wav does not exist" in refused("transcribe", "run", "gone.wav")
    assert "nowhere does not exist" in refused("transcribe", "nowhere", "valid/0.wav")
    assert "--set optim.lr has no effect" in refused("transcribe", "run", "valid/0.wav", "--set", "optim.lr=1")
    assert "not overwritten" in refused("evaluate", "run", "valid.jsonl", "--hyp", "train.jsonl")


def test_a_run_that_holds_a_config_file_is_still_a_run(finished):
    wanted = command("evaluate", "run", "valid.jsonl", "--json").out
    (finished / "config.yaml").write_text("num_processes: 2")
    assert command("evaluate", "run", "valid.jsonl", "--json").out == wanted


def test_settings_that_would_do_nothing_are_named(tmp_path):
    idle = {"decode.method": "greedy", "decode.beam": 3, "checkpoint.keep_best": 2, "train.epochs": 1}
    said = command("train", write_job(tmp_path, idle)).text
    assert "decode.beam has no effect" in said and "leaves only 2 to average" in said
    assert "decode.beam has no effect" in refused("evaluate", "run", "valid.jsonl", "--set", "decode.beam=8")
