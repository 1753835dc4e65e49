import functools
import json
import math
import multiprocessing
import shutil
import threading
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

from accel_asr.data.sampling.loader import iterating
from accel_asr.engine.base import Engine
from accel_asr.errors import RunError
from accel_asr.training.loop import Loop
from accel_asr.utils.parallel import set_up_worker_process
from scripts import tones
from tests.reference import assert_follows_the_plain_loop, uneven_job
from tests.support import (
    assert_identical,
    command,
    edit_rows,
    events,
    losses,
    refused,
    saved_steps,
    sets,
    state,
    status,
    tensors,
    toy_job,
    write_job,
)


@pytest.mark.parametrize("ctc_weight", [0.3, pytest.param(0.0, marks=pytest.mark.matrix)])
def test_a_model_learns_to_transcribe_what_it_has_not_heard(tmp_path, ctc_weight):
    tones.write_corpus(tmp_path / "train.jsonl", tones.texts(240, longest=4))
    tones.write_corpus(tmp_path / "valid.jsonl", tones.texts(20, seed=1, longest=4))
    model = {"model.width": 32, "model.feed_forward": 64, "model.layers": 1, "model.ctc_weight": ctc_weight}
    rest = {"augment.enabled": False, "data.batch_size": 8, "optim.lr": 0.01, "train.epochs": 21, "train.log_every": 50}
    command("train", write_job(tmp_path, model | rest | {"data.test": "valid.jsonl", "train.valid_every": "3 epochs"}))
    assert events(tmp_path / "run", "test")[0]["cer"] < 25


def test_accumulating_gives_a_plain_loop_over_the_whole_window(tmp_path):
    command("train", job := uneven_job(tmp_path), "--set", "train.accumulate=4")
    assert_follows_the_plain_loop(tmp_path / "run", job)


def test_workers_and_gradient_checkpointing_change_nothing(finished, tmp_path):
    changes = {"output_dir": "other", "data.workers": 2, "train.gradient_checkpointing": True}
    command("train", "job.toml", *sets(changes))
    assert_identical(finished, tmp_path / "other")


def test_gradient_checkpointing_keeps_fewer_activations(tmp_path):
    job, kept = write_job(tmp_path, {"train.epochs": None, "train.steps": 1}), Counter()
    for recompute in (False, True):

        def count(tensor, recompute=recompute):
            kept[recompute] += tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            command("train", job, *sets({"output_dir": f"run-{recompute}", "train.gradient_checkpointing": recompute}))
    assert kept[True] < kept[False] / 2


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"model.dropout": 0.0}, {"augment.speeds": [1.0]}, {"augment.time_masks": 0}]
)
def test_the_seed_dropout_and_each_augmentation_have_an_effect(finished, tmp_path, change):
    command("train", "job.toml", *sets({"output_dir": "other", **change}), stop_at=4)
    assert losses(tmp_path / "other") != losses(finished)[:4]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_really_runs_and_stays_close(finished, tmp_path, precision):
    # From the usual first scale, an early step would overflow and be skipped.
    with mock.patch.object(torch.amp, "GradScaler", functools.partial(torch.amp.GradScaler, init_scale=1024.0)):
        command("train", "job.toml", *sets({"output_dir": "half", "train.precision": precision}), stop_at=4)
    half = tmp_path / "half"
    assert events(half, "start")[0]["precision"] == precision
    assert losses(half) != losses(finished)[:4] and losses(half) == pytest.approx(losses(finished)[:4], rel=0.01)
    # The norm is that of the unscaled gradient.
    assert events(half, "train")[0]["grad_norm"] == pytest.approx(events(finished, "train")[0]["grad_norm"], rel=0.02)


def test_logging_and_validation_keep_their_intervals_and_the_last_step_has_both(tmp_path):
    intervals = {"train.epochs": None, "train.steps": 11, "train.log_every": 4, "train.valid_every": 5}
    command("train", write_job(tmp_path, intervals | {"checkpoint.every": 3, "checkpoint.keep_best": 0}))
    steps = {name: [line["step"] for line in events(tmp_path / "run", name)] for name in ("train", "valid", "epoch")}
    assert steps == {"train": [4, 8, 11], "valid": [5, 10, 11], "epoch": [8]}
    assert saved_steps(tmp_path / "run") == [3, 5, 6, 9, 10, 11]


def test_patience_ends_the_run_after_saving_and_outlasts_a_resume(tmp_path):
    job = write_job(tmp_path, {"optim.lr": 0.0, "train.patience": 3, "train.epochs": 9, "checkpoint.metric": "loss"})
    command("train", job, stop_at=19)
    assert "Ending early: no gain in loss for 3 validations" in command("train", job).out
    assert saved_steps(tmp_path / "run")[-1] == 32 and status(tmp_path / "run") == "finished"
    assert (tmp_path / "run/average").is_dir() and "--set train.patience=MORE" in command("train", job).out
    command("resume", "--ckpt", "run", "--set", "decode.normalize=none")
    assert saved_steps(tmp_path / "run")[-1] == 32


def test_without_validation_the_latest_checkpoint_is_the_result(tmp_path):
    command("train", write_job(tmp_path, {"data.valid": None, "data.test": "valid.jsonl"}))
    assert saved_steps(tmp_path / "run") == [16, 24] and not (tmp_path / "run/average").exists()
    scores = json.loads(command("evaluate", "run", "valid.jsonl", "--json").out)
    assert scores["model"].endswith("step-00000024") and scores["loss"] == events(tmp_path / "run", "test")[0]["loss"]


def add_clip(folder, manifest, key, text, samples):
    soundfile.write(folder / f"{key}.wav", samples, 16_000, "FLOAT")
    edit_rows(folder / manifest, lambda rows: [*rows, {"key": key, "source": f"{key}.wav", "target": text}])


def test_clips_that_ctc_cannot_align_are_named_and_the_weights_stay_finite(tmp_path):
    job = write_job(tmp_path, {"data.batch_size": 1, "train.epochs": 2, "data.allow_overlap": True})
    noise = np.random.default_rng(0).normal(0, 0.1, 16_000)
    for manifest in ("train.jsonl", "valid.jsonl"):
        add_clip(tmp_path, manifest, "four", "aaa", noise[: 400 + 15 * 160])
        add_clip(tmp_path, manifest, "blip", "a", noise[:160])
    add_clip(tmp_path, "train.jsonl", "five", "aaa", noise[: 400 + 16 * 160])
    add_clip(tmp_path, "train.jsonl", "nan", "a", noise * math.nan)
    add_clip(tmp_path, "train.jsonl", "silence", "", noise * 0)
    result, run = command("train", job), tmp_path / "run"
    assert "four.wav (key four, 4 frames, needs 5)" in result.out and "blip.wav (key blip, 10 ms)" in result.out
    assert "nan.wav holds samples that are NaN" in result.err and "five" not in result.text
    assert [line["utterances"] for line in events(run, "epoch")] == [22 + 2] * 2
    assert all(tensor.isfinite().all() for tensor in tensors(run).values())
    assert not any(line["skipped_steps"] for line in events(run, "train"))

    with_short_clips = events(run, "valid")[-1]
    edit_rows(tmp_path / "valid.jsonl", lambda rows: rows[:7])
    without = json.loads(command("evaluate", "run/checkpoints/step-00000050", "valid.jsonl", "--json").out)
    assert with_short_clips["utterances"] == 9 and with_short_clips["loss"] == pytest.approx(without["loss"], rel=1e-5)


def test_filters_that_leave_nothing_are_named_with_counts(tmp_path):
    error = refused("train", write_job(tmp_path, {"data.min_seconds": 0.5, "data.max_seconds": 0.51}))
    short = sum(len(text) <= 3 for text in tones.texts(22))
    assert f"{short} shorter than data.min_seconds = 0.5" in error
    assert f"{22 - short} longer than data.max_seconds = 0.51" in error


def test_an_outage_of_the_audio_stops_the_run_and_costs_it_nothing(finished, tmp_path):
    run = tmp_path / "outage"
    command("train", "job.toml", "--set", "output_dir=outage", stop_at=8)
    shutil.move("train", "away")
    assert "train/0.wav does not exist" in refused("resume", "--ckpt", run)
    for path in shutil.copytree(tmp_path / "away", tmp_path / "train").iterdir():
        path.write_bytes(b"lost")
    assert "more than data.max_unreadable = 4" in refused("resume", "--ckpt", run, "--set", "data.max_unreadable=4")
    error = refused("resume", "--ckpt", run, "--set", "data.max_unreadable=100")
    assert "Epoch 2 was empty" in error and "cannot be decoded as audio" in error
    shutil.copytree("away", "train", dirs_exist_ok=True)
    command("resume", "--ckpt", run)
    assert_identical(run, finished)


def test_a_validation_set_that_cannot_be_read_gives_no_score(finished, tmp_path):
    command("train", "job.toml", "--set", "output_dir=outage", stop_at=10)
    shutil.copytree("valid", "kept")
    for path in (tmp_path / "valid").iterdir():
        path.write_bytes(b"lost")
    assert '7 of the 7 utterances of the valid set "valid"' in refused("resume", "--ckpt", "outage")
    assert state(tmp_path / "outage")["step"] == 16
    shutil.copytree("kept", "valid", dirs_exist_ok=True)
    command("resume", "--ckpt", "outage")
    assert_identical(tmp_path / "outage", finished)


def test_a_dead_worker_is_named(tmp_path):
    train_step = Loop.train_step

    def killing(loop, *arguments):
        if loop.state.step == 3:
            multiprocessing.active_children()[0].kill()
        return train_step(loop, *arguments)

    with mock.patch.object(Loop, "train_step", killing):
        error = command("train", write_job(tmp_path, {"data.workers": 1}), expect=1).err
    assert "decodes audio died (exit code -9)" in error and "data.workers" in error


@pytest.mark.parametrize("delay", [0, 0.05])
def test_a_worker_that_dies_while_its_broken_pipe_is_handled_is_named(delay):
    loader = torch.utils.data.DataLoader(range(100), num_workers=2, worker_init_fn=set_up_worker_process)
    others = set(multiprocessing.active_children())
    with pytest.raises(RunError, match="exit code -9"), iterating(loader) as batches:
        next(batches)
        threading.Timer(delay, (set(multiprocessing.active_children()) - others).pop().kill).start()
        raise ConnectionResetError
    assert set(multiprocessing.active_children()) <= others


def test_ruined_weights_neither_push_out_finite_ones_nor_count_as_finished(tmp_path):
    run, settings = tmp_path / "run", {"data.valid": None, "checkpoint.every": 2, "checkpoint.keep_last": 1}
    command("train", write_job(tmp_path, settings), stop_at=10)
    error = command("resume", "--ckpt", run, "--set", "optim.lr=1e39", expect=1).err
    assert "from before step 11" in error and saved_steps(run)[0] == 10
    assert (
        "Nor are the weights" in command("resume", "--ckpt", run, *sets({"train.max_skipped_steps": 99}), expect=1).err
    )
    command("resume", "--ckpt", run / "checkpoints/step-00000010", "--set", "output_dir=again")
    assert all(tensor.isfinite().all() for tensor in tensors(tmp_path / "again").values())


def test_a_non_finite_step_is_skipped_and_a_streak_stops_the_run(tmp_path):
    job, run = toy_job(tmp_path, {"train.max_skipped_steps": 3}), tmp_path / "run"
    edit_rows(tmp_path / "train.jsonl", lambda rows: rows[5].update(poison=True))
    assert command("train", job).err.count("train-5") == 3
    assert sum(line["skipped_steps"] for line in events(run, "train")) == 3
    assert tensors(run, "optimizer")["front.0.weight.step"] == 24 - 3
    assert all(tensor.isfinite().all() for tensor in tensors(run).values())

    edit_rows(tmp_path / "train.jsonl", lambda rows: [row | {"poison": True} for row in rows])
    last_line = command("train", job, "--set", "output_dir=streak", expect=1).err.splitlines()[-1]
    assert "3 steps in a row" in last_line and "train-" in last_line
    assert status(tmp_path / "streak") == "failed"


def test_running_out_of_memory_names_the_setting_and_the_job_may_then_change(tmp_path):
    with mock.patch.object(Engine, "finish_step", side_effect=torch.OutOfMemoryError):
        assert "Lower data.batch_seconds" in command("train", write_job(tmp_path), expect=1).err
    command("train", write_job(tmp_path, {"data.batch_size": 2, "train.epochs": 1}))
    assert saved_steps(tmp_path / "run") == [11]
