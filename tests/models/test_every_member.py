"""Every optional member of `Family` that release 0.1.0 documented still takes effect when a user overrides it."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

import accel_asr
from accel_asr.engine import compiling
from accel_asr.engine.base import Engine
from tests.models.every_member import CALLS, PRETRAINED_VALUE, EveryMember
from tests.support import (
    TOY_CODE,
    assert_identical,
    checkpoints,
    command,
    edit_rows,
    events,
    losses,
    refused,
    sets,
    tensors,
    toy_job,
)


@pytest.fixture
def job(tmp_path):
    CALLS.clear()
    return toy_job(tmp_path, {"model.family": "tests.models.every_member:EveryMember", "train.epochs": 2})


def transcribe(file, settings=None):
    return command("transcribe", "run", file, *TOY_CODE, *sets(settings or {})).out.strip()


def test_it_trains_resumes_exactly_and_decodes(tmp_path, job):
    """Covers `Options`, `Decode`, `metrics`, `methods`, `check_decoding`, and which options can be changed."""
    ranked = sets({"checkpoint.metric": "letter_acc"})
    command("train", job, *ranked, "--set", "output_dir=unbroken")
    command("train", job, *ranked, stop_at=5)
    command("resume", "--ckpt", "run", *TOY_CODE)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert all(0 <= line["letter_acc"] <= 1 for line in events(tmp_path / "run", "valid"))

    longer = [*TOY_CODE, "--set", "train.epochs=3"]
    assert "A resume cannot change model.gain" in refused("resume", "--ckpt", "run", *longer, "--set", "model.gain=2")
    command("resume", "--ckpt", "run", *longer, "--set", "model.dropout=0.5")

    letter = transcribe("valid/0.wav", {"decode.method": "greedy"})
    assert letter in set("abcde") and transcribe("valid/0.wav") == letter.upper(), "the first method is the default"
    assert transcribe("valid/0.wav", {"decode.repeats": 2, "model.suffix": "!"}) == f"{letter * 2}!".upper()
    for setting, message in {
        "decode.method=beam": "only auto, loud, greedy",
        "decode.repeats=4": "at most three times",
        "model.gain=2": "no effect on a trained model",
    }.items():
        assert message in refused("transcribe", "run", "valid/0.wav", *TOY_CODE, "--set", setting)


def test_its_defaults_assets_notes_and_first_weights_reach_the_run(tmp_path, job):
    """Covers `defaults`, `fit`, `restore`, `notes`, `pretrained_weights`, `origin` and `bases`."""
    assert accel_asr.load_job(job, {"model.gain": 2.0}).optim.lr == 0.04
    out = command("train", job, *sets({"seed": 7, "model.freeze": ["front"]})).out
    assert CALLS["fit"] == [{"rows": 22, "seed": 7, "kept": set()}]
    letters = json.loads((checkpoints(tmp_path / "run")[-1] / "letters.json").read_text())
    assert f"it knows the letters {''.join(letters)}" in out and "a table of quarters" in out
    assert torch.equal(tensors(tmp_path / "run")["front.weight"], torch.full((4, 1), PRETRAINED_VALUE))

    with mock.patch.object(EveryMember, "exporters", {"none": lambda *_: ""}):  # only a model card shows the bases
        command("export", "run", "-o", "out", *TOY_CODE)
    assert "Made from quarters" in Path("out/README.md").read_text()


def test_a_warm_start_follows_its_asset_tensors_and_weight_options(job):
    command("train", job)
    warm_start = {"model.init_from": "run", "train.epochs": 1}
    said = command("train", job, *sets({**warm_start, "output_dir": "louder", "model.gain": 2.0})).text
    assert "was trained with model.gain = 1.0" in said and CALLS["fit"][-1]["kept"] == {"letters.json"}
    command("train", job, *sets({**warm_start, "output_dir": "new-head", "model.init_exclude": ["head"]}))
    assert CALLS["fit"][-1]["kept"] == set()


def test_its_problem_leaves_a_row_out_and_its_check_refuses_one(tmp_path, job):
    edit_rows(tmp_path / "train.jsonl", lambda rows: [{**rows[0], "skip": True}, *rows[1:]])
    assert "1 that the family was told to skip" in command("train", job).out
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == 21
    edit_rows(tmp_path / "valid.jsonl", lambda rows: [{**rows[0], "forbidden": True}, *rows[1:]])
    assert "The family refuses" in refused("train", job, "--set", "output_dir=refused")


def test_training_collates_what_it_draws_after_probing_the_largest_batch(job):
    """Covers `Augment`, `draw` and `collate_largest`."""
    command("train", job, *sets({"augment.mark": "drawn", "augment.speeds": [0.8], "train.try_batches": True}))
    marks = [call["marks"] for call in CALLS["forward"]]
    assert marks[0] == {"largest"} and marks[-16:] == [{"drawn"}] * 16
    assert set(CALLS["draw"]) == {1 / 0.8}
    assert {mark for call in CALLS["validate"] for mark in call["marks"]} == {None}, "validation must not draw"


def test_audio_follows_its_sample_rate_and_its_length_limits(tmp_path, job):
    """Covers `sample_rate`, `least_seconds` and `most_seconds`."""
    command("train", job, *sets({"data.batch_seconds": 4, "train.epochs": 1, "augment.enabled": False}))
    assert len(losses(tmp_path / "run")) == 11, "4 s should hold two of the 22 clips, each padded to 2 s"
    soundfile.write("long.wav", np.random.default_rng(0).normal(0, 0.1, 7 * 16_000), 16_000)
    CALLS.clear()
    transcribe("long.wav")
    pieces = [samples for lengths in CALLS["collate"] for samples in lengths]
    assert sum(pieces) == pytest.approx(7 * 8000, abs=len(pieces)) and max(pieces) <= 3 * 8000


def test_gradient_checkpointing_recomputes_its_blocks(job):
    command("train", job, *sets({"train.gradient_checkpointing": True, "train.try_batches": False}))
    assert CALLS["block"].count(True) == 2 * len(CALLS["forward"]) > 0


def test_the_engine_is_told_that_it_skips_parameters(job):
    with mock.patch.object(Engine, "prepare", autospec=True, side_effect=Engine.prepare) as prepare:
        command("train", job)
    assert prepare.call_args.args[-1] is True


def test_padding_for_cuda_graphs_widens_its_inputs(tmp_path, job):
    """Covers `has_few_shapes` and `widen`. Without a compiler, nothing is compiled but the padding stays."""
    command("train", job, "--set", "output_dir=plain")
    assert not CALLS["widen"]
    with mock.patch.object(compiling, "find_missing_compiler", return_value="g++"):
        command("train", job, "--set", "train.compile=graphs")
    assert {call["samples"] for call in CALLS["forward"][-16:]} <= set(CALLS["widen"])
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "plain"), rel=1e-5)


@pytest.mark.parametrize(("epochs", "is_compiled"), [(1, False), pytest.param(8, True, marks=pytest.mark.matrix)])
def test_auto_compiles_from_its_compile_hours(tmp_path, job, epochs, is_compiled):
    with (
        mock.patch.object(compiling, "find_missing_compiler", return_value=None),
        torch.compiler.set_stance("force_eager"),
    ):
        command("train", job, *sets({"train.epochs": epochs, "train.compile": "auto"}))
    assert events(tmp_path / "run", "start")[0]["compile"] is is_compiled
