"""A run's result is its best checkpoint or its average, and is compared with the model that it started from."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

from accel_asr.checkpoint import average
from accel_asr.checkpoint.state import read_state
from accel_asr.inference import loading
from scripts import tones
from tests.support import checkpoints, command, events, refused, state, write_job

BY_LOSS = {"checkpoint.metric": "loss", "data.test": "test.jsonl", "decode.method": "greedy"}


@pytest.fixture(autouse=True)
def _test_set(tmp_path):
    tones.write_corpus(tmp_path / "test.jsonl", tones.texts(4, 5))


def evaluated(model, manifest="valid.jsonl"):
    return json.loads(command("evaluate", model, manifest, "--json").out)


def card_rows(model):
    command("export", model, "-o", "model")
    lines = Path("model/README.md").read_text().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")][1:]


def change_state(folder, **fields):
    (folder / "state.json").write_bytes(read_state(folder).model_copy(update=fields).to_bytes())


def test_a_checkpoint_that_validates_better_than_the_average_is_the_result(tmp_path):
    """The loss falls at every validation, so the earlier checkpoints spoil the average."""
    printed, run = command("train", write_job(tmp_path, BY_LOSS)).out, tmp_path / "run"
    last, (validated,), (test,) = checkpoints(run)[-1], events(run, "average"), events(run, "test")
    assert validated["loss"] == pytest.approx(evaluated(run / "average")["loss"])
    assert state(run / "average")["scores"]["loss"] == validated["loss"] > state(last)["scores"]["loss"]
    assert f"The result is {last}" in printed and f"It validates at loss {state(last)['scores']['loss']:.4f}" in printed
    scores = evaluated(run, "test.jsonl")
    assert (scores["model"], test["steps"], test["loss"]) == (str(last), [24], pytest.approx(scores["loss"]))
    assert json.loads(command("status", run, "--json").out)["result"]["path"] == str(last)
    command("train", write_job(tmp_path, {"model.init_from": "run", "output_dir": "next", "train.epochs": 1}))
    assert f"tensors from {last}" in (tmp_path / "next/train.log").read_text()


def test_an_average_that_validates_better_is_the_result(finished):
    for checkpoint in checkpoints(finished):
        change_state(checkpoint, scores={"wer": 999.0, "loss": 99.0})
    assert f"The run's result is {finished / 'average'}" in command("average-best", finished, "-n", 2).out
    assert evaluated(finished)["model"] == str(finished / "average")
    assert "(of an earlier result, from steps 24)" in command("status", finished).out
    assert "It was the run's result" in command("average-best", finished, "-n", 1).err
    assert [16, 24] in [state(path)["averaged"] for path in finished.glob("average-step-*")]


def test_a_damaged_average_gives_way_to_the_best_checkpoint(finished):
    (finished / "average/state.json").write_text("")
    assert "That average is passed over" in command("transcribe", finished, "valid/0.wav").err


@pytest.mark.parametrize("valid", ["valid.jsonl", None])
def test_an_average_that_later_checkpoints_have_overtaken_is_not_the_result(tmp_path, valid):
    command("train", write_job(tmp_path, {**BY_LOSS, "data.valid": valid, "checkpoint.every": 4}), stop_at=9)
    command("average-best", "run", "--last", "-n", 1)
    assert valid or evaluated("run")["model"].endswith("average")
    shutil.move("run/average", "early")  # a live run would not have moved it aside
    command("resume", "--ckpt", "run", stop_at=18)
    shutil.move("early", "run/average")
    assert evaluated("run")["model"].endswith("step-00000016" if valid else "step-00000018")


def test_an_average_that_could_not_be_validated_is_written_but_is_not_the_result(finished):
    Path("valid.jsonl").rename("gone.jsonl")
    done = command("average-best", finished, "-n", 2)
    assert "is not validated" in done.err and "valid.jsonl" in done.err
    assert len(state(finished / "average")["averaged"]) == 2
    assert "step-" in evaluated(finished, "gone.jsonl")["model"]


def test_a_held_out_set_validates_the_average_too(tmp_path):
    command("train", write_job(tmp_path, {"data.valid": None, "data.hold_out": 0.2, "train.epochs": 2}))
    assert "It validates at" in command("average-best", "run", "-n", 1).out
    scores = [state(checkpoint)["scores"] for checkpoint in checkpoints(tmp_path / "run")]
    assert state(tmp_path / "run/average")["scores"] in scores


def test_the_base_is_tested_too_and_the_card_has_only_its_scores_and_the_results(tmp_path, tiny):
    job = tiny.job(tmp_path, "ctc", {**BY_LOSS, "train.epochs": 2, "optim.lr": 3e-3})
    printed, run = command("train", job).out, tmp_path / "run"
    (base,), (test,), first = events(run, "base"), events(run, "test"), events(run, "valid")[0]
    assert base["loss"] == pytest.approx(evaluated(tiny["wav2vec2"], "test.jsonl")["loss"], rel=1e-4)
    assert f"The test went from loss {base['loss']:.4f} at the start to loss {test['loss']:.4f}" in printed
    scores = evaluated(run)
    assert f"Validation went from loss {first['loss']:.4f} at the start to loss {scores['loss']:.4f}" in printed
    lines = [("before training", "valid", first), ("these", "valid", scores), ("before training", "test", base)]
    expected = [(weights, data, f"{line['cer']:.2f}") for weights, data, line in [*lines, ("these", "test", test)]]
    assert [(row[0], row[1], row[4]) for row in card_rows(run)] == expected


def test_a_run_that_never_beat_its_base_says_so_and_is_not_exported(tmp_path, tiny):
    trained = command("train", tiny.job(tmp_path, "ctc", {"optim.lr": 0.0, "checkpoint.metric": "loss"}))
    assert "Nothing in the run beat its base" in trained.err
    assert "Nothing in the run beat its base" in command("transcribe", "run", "valid/0.wav").err
    message = refused("export", "run", "-o", "model")
    assert "name a checkpoint" in message and not Path("model").exists()
    command("export", message.split()[-1], "-o", "model")


def test_a_warm_start_is_a_base_too(finished, tmp_path):
    job = write_job(tmp_path, {"model.init_from": "run", "output_dir": "next", "train.epochs": 1, "optim.lr": 0.0})
    assert "Nothing in the run beat its base" in command("train", job).err
    command("train", job, "--set", "output_dir=changed", stop_at=2)
    resumed = command("resume", "--ckpt", "changed", "--set", "data.valid=test.jsonl", "--allow-data-change")
    assert "Nothing in the run beat its base" in resumed.err
    assert state(tmp_path / "changed")["first_scores"]["loss"] == evaluated(finished, "test.jsonl")["loss"]


def spoil(path):
    """Fills the file with NaN. Its header stays valid, so the fault shows only in decoding."""
    soundfile.write(path, np.full(soundfile.info(path).frames, np.nan), 16_000, "FLOAT")


def test_a_test_set_with_an_unreadable_file_gets_no_score_and_a_validation_says_what_it_lacks(tmp_path):
    job = write_job(tmp_path, {**BY_LOSS, "train.epochs": 1})
    spoil("test/1.wav")
    spoil("valid/1.wav")
    done, run = command("train", job), tmp_path / "run"
    assert not events(run, "test") and "test/1.wav" in done.err and "gets no score" in done.err
    (valid,) = events(run, "valid")
    Path("rest.jsonl").write_text(
        "".join(row for row in Path("valid.jsonl").read_text().splitlines(True) if "valid/1.wav" not in row)
    )
    assert (valid["utterances"], valid["unreadable"], valid["cer"]) == (6, 1, evaluated(run, "rest.jsonl")["cer"])
    assert "6 utterances, without 1 unreadable" in done.out


@pytest.mark.parametrize("when", ["choose_checkpoints", "write_checkpoint"])
def test_averaging_chooses_again_when_a_live_run_prunes(finished, when):
    real, victim = getattr(average, when), finished / "checkpoints/step-00000024"

    def pruning(*arguments, **options):
        if when == "choose_checkpoints":
            chosen = real(*arguments, **options)
            shutil.rmtree(victim, ignore_errors=True)
            return chosen
        shutil.rmtree(victim, ignore_errors=True)
        return real(*arguments, **options)

    expected = torch.stack([average.Checkpoint.open(path).weights()["ctc.bias"] for path in checkpoints(finished)])
    with mock.patch.object(average, when, pruning):
        assert command("average-best", finished, "--last").err == ""
    steps = state(finished / "average")["averaged"]
    assert steps == ([8, 16] if when == "choose_checkpoints" else [8, 16, 24])  # open files outlive their names
    averaged = average.Checkpoint.open(finished / "average").weights()["ctc.bias"]
    torch.testing.assert_close(averaged, expected[: len(steps)].mean(0))


def test_loading_chooses_again_when_a_live_run_prunes(finished):
    shutil.rmtree(finished / "average")
    real, pruned = loading.restore_assets, []

    def pruning(*arguments):
        if not pruned:
            pruned.append(evaluated_before)
            shutil.rmtree(evaluated_before)
        real(*arguments)

    evaluated_before = evaluated(finished)["model"]
    with mock.patch.object(loading, "restore_assets", pruning):
        assert evaluated(finished)["model"] != evaluated_before
