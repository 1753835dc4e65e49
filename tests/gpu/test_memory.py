"""Filling the device's memory, and running out of it."""

import re
import tomllib
from unittest import mock

import pytest
import torch

from accel_asr.models.conformer.family import ConformerFamily
from scripts import tones
from tests.gpu.support import EXACT, environment, max_ranks, only_free
from tests.launching import Process, launcher
from tests.support import command, events, losses, refused, sets, state, tensors, train_a_talker, write_job

MEGABYTE = 2**20
# 14 hours, of one clip of 2 s.
LARGE = {"data.train": [{"path": "clip.jsonl", "weight": 1000}] * 25, "data.batch_size": None, "data.valid": None}
LARGE |= {"model.subsampling_channels": 64, "model.mel_bins": 80, "train.epochs": None, "train.steps": 2}
LARGE |= {"train.precision": "fp32", "data.workers": 0}


def stored(run):
    return tomllib.loads((run / "job.toml").read_text())


@pytest.fixture
def large_job(tmp_path):
    tones.write_corpus(tmp_path / "clip.jsonl", ["abcde" * 4])
    return write_job(tmp_path, {**LARGE, "data.batch_seconds": "auto"})


def test_auto_searches_upwards_and_finds_a_budget_that_fills_the_device_and_trains(tmp_path, large_job):
    tried, collate = [], ConformerFamily.collate_largest

    def watched(family, utterances, waves):
        tried.append(sum(map(len, waves)) / 16_000)
        assert tried[-1] < 2000, "this micro-batch would have filled the host's memory"
        return collate(family, utterances, waves)

    with only_free(100 * MEGABYTE), mock.patch.object(ConformerFamily, "collate_largest", watched):
        before = torch.cuda.memory_allocated()
        assert "the most that fits" in command("train", large_job).out
        peak = torch.cuda.max_memory_allocated() - before
        budget = stored(tmp_path / "run")["data"]["batch_seconds"]
        error = refused("train", large_job, *sets({"output_dir": "double", "data.batch_seconds": 2 * budget}))
    assert "Lower data.batch_seconds" in error and max(tried) <= 2 * budget
    assert 70 * MEGABYTE < peak < 100 * MEGABYTE


def test_the_summary_gives_the_device_and_what_a_step_uses_and_says_when_it_is_mostly_empty(tmp_path, large_job):
    before = torch.cuda.memory_allocated()
    out = command("train", large_job, "--set", "data.batch_seconds=30").out
    start = events(tmp_path / "run", "start")[0]
    assert re.search(rf"Device +{start['device_name']} with [\d.]+ GB of memory; a step uses about [\d.]+ MB", out)
    assert start["step_bytes"] == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.25)
    assert out.count('The GPU is mostly empty. In a new run, set data.batch_seconds = "auto"') == 1

    with mock.patch("accel_asr.engine.memory.total_bytes", return_value=2 * start["step_bytes"]):
        out = command("train", large_job, *sets({"output_dir": "full", "data.batch_seconds": 30})).out
    assert "(50%)" in out and "mostly empty" not in out


def test_init_writes_a_job_that_is_sized_for_the_gpu_unless_it_is_told_otherwise(tmp_path):
    tones.write_corpus(tmp_path / "corpus/train.jsonl", tones.texts(60))
    assert torch.cuda.get_device_name() in command("init", "corpus", "--set", "train.epochs=1").out
    assert stored(tmp_path)["data"]["batch_seconds"] == "auto"
    assert "but an epoch has only" in command("train", "job.toml").out
    for number, setting in enumerate(["train.device=cpu", "data.batch_size=4"]):
        command("init", "corpus", "-o", f"{number}.toml", "--set", setting)
        assert "batch_seconds" not in (tmp_path / f"{number}.toml").read_text()


def decoding_at_most(rows):
    """A micro-batch of more rows asks the device for more than it has."""
    decode = ConformerFamily.decode

    def hungry(family, model, inputs, settings):
        if len(inputs["waves"]) > rows:
            torch.empty(2**50, device="cuda")
        return decode(family, model, inputs, settings)

    return mock.patch.object(ConformerFamily, "decode", hungry)


def test_a_micro_batch_that_cannot_be_decoded_is_halved_and_scores_the_same(tmp_path):
    job = write_job(tmp_path, {**EXACT, "data.batch_size": 7, "train.epochs": 1, "data.test": "valid.jsonl"})
    train_a_talker(job, "--set", "output_dir=whole")
    with decoding_at_most(2):
        train_a_talker(job)
    for event in ("valid", "test"):
        (halved,), (whole,) = events(tmp_path / "run", event), events(tmp_path / "whole", event)
        for name in ("loss", "acc", "cer", "utterances"):
            assert halved[name] == pytest.approx(whole[name], rel=1e-4) and whole["empty"] < 1


def test_a_run_that_cannot_decode_one_utterance_saves_its_steps_before_it_gives_up(tmp_path):
    job = write_job(tmp_path, {**EXACT, "train.epochs": 2})
    command("train", job, "--set", "output_dir=unbroken")
    with decoding_at_most(0):
        error = command("train", job, expect=1).err
    assert re.search(r"Out of memory while decoding valid-\d \([\d.]+ s\) on its own", error)
    assert (state(tmp_path / "run")["step"], state(tmp_path / "run")["validation_due"]) == (8, True)
    command("resume", "--ckpt", "run")
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-3)
    assert [line["step"] for line in events(tmp_path / "run", "valid")] == [8, 16]


@pytest.mark.matrix
def test_sharded_weights_that_do_not_fit_whole_are_saved_before_the_run_gives_up(tmp_path):
    job, ranks = write_job(tmp_path, {**EXACT, "train.batches_per_step": 2, "train.try_batches": False}), max_ranks()
    if ranks == 1:
        pytest.skip("one GPU holds all the weights anyway")
    words = [*launcher("fsdp", ranks, module="tests.gpu.full_device"), "train", job]
    with Process(words, tmp_path, environment(ranks)) as process:
        assert process.wait() != 0 and "Out of memory for validation" in process.text, process.text
    assert (state(tmp_path / "run")["step"], state(tmp_path / "run")["validation_due"]) == (4, True)


def test_saving_pins_no_copy_of_the_checkpoint(tmp_path, counters):
    command("train", write_job(tmp_path, {"model.width": 256, "train.epochs": 1, "data.workers": 0}))
    weights = sum(tensor.nbytes for tensor in tensors(tmp_path / "run").values())
    assert 0 < counters.pinned_bytes().peak < weights / 2
