"""The largest micro-batches are tried before the first step, and "auto" finds the largest budget."""

import json
import re
import tomllib
from unittest import mock

import numpy as np
import pytest
import soundfile

from accel_asr.engine import memory
from accel_asr.training.setup import dry_run
from scripts import tones
from tests.support import TOY_CODE, assert_identical, command, edit_rows, events, refused, sets, toy_job, write_job
from tests.toy import Toy

AUTO = {"data.batch_size": None, "data.batch_seconds": "auto", "augment.speeds": [1.0], "train.epochs": 2}


def budget(run):
    return tomllib.loads((run / "job.toml").read_text())["data"]["batch_seconds"]


def test_a_batch_that_does_not_fit_is_found_before_the_first_step_with_the_setting_to_change(tmp_path):
    message = refused("train", toy_job(tmp_path, {"model.memory_rows": 2}))
    assert "before any training" in message and "Lower data.batch_size (now 3)" in message
    assert re.search(r"3 x [\d.]+ s, .* as in .*train.jsonl:\d+", message)
    assert not (tmp_path / "run/run.json").exists()
    command("train", "job.toml", "--set", "data.batch_size=2")


def test_a_failure_of_cudnn_is_quoted_since_it_may_be_no_lack_of_memory(tmp_path):
    with mock.patch.object(Toy, "logits", side_effect=RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")):
        assert "fails in cuDNN (cuDNN error: CUDNN_STATUS_NOT_SUPPORTED)" in refused("train", toy_job(tmp_path))


def test_a_resume_tries_again_and_a_refusal_costs_nothing(tmp_path):
    command("train", toy_job(tmp_path), "--set", "output_dir=whole")
    command("train", "job.toml", stop_at=3)
    assert "before any training" in refused("resume", "--ckpt", "run", *TOY_CODE, "--set", "model.memory_rows=2")
    command("resume", "--ckpt", "run", *TOY_CODE)
    assert_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("kind", ["audio", "text"])
def test_one_outlier_among_many_is_found_without_running_out_of_host_memory(tmp_path, kind):
    tones.write_corpus(tmp_path / "train.jsonl", ["abc"] * 40 + ["abcde" * 20 if kind == "audio" else "abc"])
    if kind == "text":
        edit_rows(tmp_path / "train.jsonl", lambda rows: rows[-1].update(target="ab" * 400))
    job = write_job(
        tmp_path, {"data.batch_size": 8 if kind == "text" else 7, "model.ctc_weight": 0.0, "train.epochs": 1}
    )
    with mock.patch.object(memory, "free_bytes", return_value=5_000_000):
        message = refused("train", job)
        assert "needs over" in message and "train.jsonl:41" in message
        edit_rows(tmp_path / "train.jsonl", lambda rows: rows[:-1])
        command("train", job)


def test_the_batch_with_the_most_frames_times_labels_is_tried_though_others_have_more_of_each(tmp_path):
    # The batches are of 8 x 0.5 s, 2 x 1.9 s and 1 x 4 s. They have 960, 800 and 2 characters.
    rows = []
    for seconds, letters, count in [(0.5, 120, 8), (1.9, 400, 2), (4.0, 2, 1)]:
        soundfile.write(
            tmp_path / f"{seconds}.wav", np.random.default_rng(0).normal(0, 0.1, int(16_000 * seconds)), 16_000
        )
        rows += [{"key": f"{seconds}-{n}", "source": f"{seconds}.wav", "target": "a" * letters} for n in range(count)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = toy_job(tmp_path, {**AUTO, "data.batch_seconds": 4.2, "train.epochs": 1})
    with mock.patch.object(dry_run, "noise_inputs", wraps=dry_run.noise_inputs) as noise_inputs:
        command("train", job)
    assert {len(call.args[0].longest_transcript.target) for call in noise_inputs.call_args_list} == {120, 400, 2}


def test_a_model_whose_optimizer_does_not_fit_is_told_so_and_the_dry_run_can_be_skipped(tmp_path):
    with mock.patch.object(memory, "free_bytes", return_value=1000):
        assert "the optimizer take" in refused("train", write_job(tmp_path, {"train.epochs": 1}))
        command("train", "job.toml", "--set", "train.try_batches=false")


def test_the_copy_for_saving_counts_against_the_hosts_memory(tmp_path):
    command("train", toy_job(tmp_path, {"train.epochs": 1}))
    weights = events(tmp_path / "run", "start")[0]["parameter_bytes"]
    with mock.patch.object(
        memory, "free_bytes", return_value=5 * weights
    ):  # training takes 3 more, and so does the copy
        assert "the optimizer take" in refused("train", "job.toml", "--set", "output_dir=tight")


@pytest.mark.parametrize("job", [toy_job, write_job])
def test_the_dry_run_changes_no_result(tmp_path, job):
    more = (
        {"model.batch_norm": True, "data.batch_size": 4} if job is toy_job else {"train.gradient_checkpointing": True}
    )
    command("train", job(tmp_path, {**more, "train.epochs": 1}))
    command("train", "job.toml", *sets({"output_dir": "untried", "train.try_batches": False}))
    assert_identical(tmp_path / "run", tmp_path / "untried")


def test_auto_finds_the_largest_budget_and_a_resume_keeps_it_on_a_larger_machine(tmp_path):
    tones.write_corpus(tmp_path / "train.jsonl", ["abcde"] * 10)
    settings = {**AUTO, "data.train": [{"path": "train.jsonl", "weight": 40}], "model.memory_rows": 12}
    assert "the most that fits" in command("train", toy_job(tmp_path, settings), stop_at=3).out
    found = budget(tmp_path / "run")
    more = {"output_dir": "more", "data.batch_seconds": max(found * 1.05, found + 1)}
    assert "does not fit" in refused("train", "job.toml", *sets(more))

    command("train", "job.toml", stop_at=6)
    command("resume", "--ckpt", "run", *TOY_CODE, "--set", "model.memory_rows=1000")
    command("train", "job.toml", *sets({"output_dir": "fixed", "data.batch_seconds": found}))
    assert budget(tmp_path / "run") == found
    assert_identical(tmp_path / "run", tmp_path / "fixed")


def test_auto_follows_the_hosts_memory_and_leaves_a_small_corpus_enough_steps(tmp_path):
    job = write_job(tmp_path, {**AUTO, "data.train": [{"path": "train.jsonl", "weight": 30}], "train.epochs": 1})
    assert "too few steps" in command("train", job).out
    assert 20 <= events(tmp_path / "run", "epoch")[0]["step"] < 30
    command("train", job, *sets({"output_dir": "accumulated", "train.accumulate": 4}), stop_at=1)
    assert budget(tmp_path / "accumulated") == budget(tmp_path / "run") // 4
    with mock.patch.object(memory, "free_bytes", return_value=3_000_000):
        assert "the most that fits" in command("train", job, "--set", "output_dir=small", stop_at=1).out
    assert budget(tmp_path / "small") < budget(tmp_path / "run")
    command("check", job)
    command("evaluate", "run", "valid.jsonl", "--set", "data.batch_seconds=auto")


def test_auto_says_so_when_not_even_one_utterance_fits(tmp_path):
    assert "smallest data.batch_seconds" in refused("train", toy_job(tmp_path, {**AUTO, "model.memory_rows": 0}))
