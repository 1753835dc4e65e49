"""Each engine on two real CPU ranks, against one process. One launch runs the main jobs, and one the corner cases."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
import soundfile
import torch

from scripts import tones
from tests.launching import run_on_ranks, task
from tests.reference import assert_follows_the_plain_loop, uneven_job
from tests.support import (
    MICRO,
    TOY_CODE,
    assert_identical,
    command,
    edit_rows,
    events,
    losses,
    sets,
    state,
    tensors,
    toy_job,
    train_a_talker,
    write_job,
)

ENGINES = {"ddp": "ddp", "fsdp": "fsdp", **dict.fromkeys(["zero1", "zero2", "zero3", "zero3-offload"], "deepspeed")}
TINY = {key: value for key, value in MICRO.items() if not key.startswith("model.")}


def write_jobs(folder):
    """Steps are 4 micro-batches, or 2 where an epoch is to end on a filler."""
    four, two = {"train.batches_per_step": 4}, {"train.batches_per_step": 2}
    short = {"train.epochs": 1, **four}
    write_job(folder, {**four, "train.epochs": 5, "train.valid_every": 5}, "tiny.toml", TINY)
    micro = {"data.test": "valid.jsonl", "checkpoint.max_shard_size": "20KB", "optim.lr_scale": {"encoder": 0.5}}
    write_job(folder, {**four, **micro, "augment.noise": "valid", "augment.telephone": 0.3}, "micro.toml")
    write_job(folder, {**short, "train.precision": "bf16"}, "bf16.toml")
    write_job(folder, {**short, "train.gradient_checkpointing": True}, "recomputed.toml")
    wide = {"model.subsampling_channels": 128}  # enough for the CPU's own subsampling
    write_job(folder, {**short, **wide, "model.ctc_weight": 0.0, "decode.valid_method": "beam"}, "attention.toml")
    toy_job(folder, {**two, "train.precision": "fp16", "data.batch_size": 1, "train.epochs": 1}, "fp16.toml")
    toy_job(folder, {**two, "model.freeze": "front", "checkpoint.exclude": "front"}, "frozen.toml")
    shutil.copy(folder / "train.jsonl", folder / "poisoned.jsonl")
    edit_rows(folder / "poisoned.jsonl", lambda rows: rows[5].update(poison=True))
    toy_job(folder, {**two, "data.train": "poisoned.jsonl"}, "poisoned.toml")
    tones.write_corpus(folder / "one.jsonl", ["abc"])
    write_job(
        folder, {**two, "data.train": "one.jsonl", "data.valid": "one.jsonl", "data.allow_overlap": True}, "one.toml"
    )
    seven = {"data.train": "valid.jsonl", "data.allow_overlap": True, "data.batch_size": 1, "train.epochs": 2}
    write_job(folder, {**two, **seven}, "seven.toml")
    toy_job(folder, {**two, "optim.name": "sgd", "optim.momentum": 0.9}, "momentum.toml")
    uneven_job(folder)
    command("pack", folder / "train.jsonl", "-o", folder / "shards", "--shard-size", 8)
    tones.write_corpus(folder / "failing.jsonl", tones.texts(4, 2))
    soundfile.write(folder / "failing/1.wav", [math.nan] * 8000, 16_000, "FLOAT")  # its header is valid
    mixture = [{"path": "shards", "weight": 1.5}, "failing.jsonl"]
    toy_job(folder, {**two, "data.train": mixture, "data.slices": 2, "train.epochs": 2}, "packed.toml")


JOBS = ["tiny", "micro", "bf16"]
CORNERS = ["recomputed", "attention", "fp16", "frozen", "poisoned", "one", "seven", "momentum", "packed"]
BROKEN = {"micro": 3, "packed": 3, "momentum": 2, "fp16": 6, "frozen": 5}


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    write_jobs(folder)
    for name in JOBS + CORNERS:
        command("train", folder / f"{name}.toml", *sets({"output_dir": folder / "single" / name}))
    train_a_talker(folder / "micro.toml", *sets({"output_dir": folder / "single/talker", "train.epochs": 1}))
    return folder / "single"


def on_each_engine(*quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.matrix) for name in ENGINES]


def train(config, name, run, *more, **options):
    return task("train", f"{name}.toml", "--set", f"output_dir={config}/{run}", *more, **options)


def launched(folder, config, jobs, more):
    tasks = {name: train(config, name, name) for name in jobs}
    for name in (name for name in jobs if name in BROKEN):
        tasks[f"{name}-stopped"] = train(config, name, f"{name}-broken", stop_at=BROKEN[name])
        tasks[f"{name}-resumed"] = train(config, name, f"{name}-broken")
    results = run_on_ranks(folder, config, tasks | more)

    codes = {
        name: 75 if name.endswith("stopped") else 2 if name in ("precision", "accumulation") else 0
        for name in tasks | more
    }
    assert {name: result.code for name, result in results.items()} == codes, [result.err for result in results.values()]
    for run in (path for path in (folder / config).iterdir() if path.is_dir()):
        assert {(line["engine"], line["world_size"]) for line in events(run, "start")} == {(ENGINES[config], 2)}
    return SimpleNamespace(config=config, runs=folder / config, results=results)


@pytest.fixture(scope="module", params=on_each_engine("ddp", "fsdp", "zero3"))
def launch(request, single):
    config = request.param
    more = {
        "uneven": train(config, "uneven", "uneven", "--set", "train.accumulate=2"),
        "left-stopped": train(config, "micro", "left", stop_at=3),
        "evaluate": task("evaluate", "single/talker", "valid.jsonl", "--json", "--hyp", f"{config}/hypotheses.jsonl"),
        "precision": train(config, "bf16", "no", environment={"ACCELERATE_MIXED_PRECISION": "fp16"}),
        "accumulation": train(config, "micro", "no", environment={"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "5"}),
    }
    return launched(single.parent, config, JOBS, more)


@pytest.fixture(scope="module", params=on_each_engine("ddp"))
def corners(request, single):
    config = request.param
    return launched(single.parent, config, CORNERS, {"shards-stopped": train(config, "packed", "shards", stop_at=5)})


def assert_close_runs(run, other):
    assert losses(run) == pytest.approx(losses(other), abs=1e-4)
    for field in ("lr", "grad_norm"):
        actual, expected = ([line[field] or 0 for line in events(folder, "train")] for folder in (run, other))
        assert actual == pytest.approx(expected, rel=1e-3)
    for actual, expected in zip(events(run, "valid"), events(other, "valid"), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)
    for stem in ("model", "optimizer"):
        torch.testing.assert_close(tensors(run, stem), tensors(other, stem), rtol=0, atol=2e-4)


def test_the_tiny_conformer_matches_one_process_with_dropout_and_augmentation(launch, single):
    assert len(losses(launch.runs / "tiny")) == 10
    assert_close_runs(launch.runs / "tiny", single / "tiny")


def test_a_ranks_memory_shrinks_where_it_should(launch, single):
    whole, start = events(single / "tiny", "start")[0]["parameter_bytes"], events(launch.runs / "tiny", "start")[0]
    weights, moments = {"ddp": (1, 2), "zero1": (1, 1), "zero2": (1, 1)}.get(launch.config, (0.5, 1))
    assert start["parameter_bytes"] / whole == pytest.approx(weights, abs=0.01)
    assert launch.results["tiny"].optimizer_bytes / whole == pytest.approx(moments, abs=0.02)
    if launch.config.startswith("zero"):
        offload = " with offload" if launch.config.endswith("offload") else ""
        assert start["engine_detail"] == f"deepspeed ZeRO-{launch.config[4]}{offload}"


def test_accumulation_clipping_and_a_short_last_step_match_a_plain_loop(launch, single):
    assert_follows_the_plain_loop(launch.runs / "uneven", single.parent / "uneven.toml")


def test_bf16_really_runs(launch, single):
    run, fp32 = launch.runs / "bf16", losses(single / "recomputed")
    assert events(run, "start")[0]["precision"] == "bf16" and not any(
        line["skipped_steps"] for line in events(run, "train")
    )
    assert losses(run) == pytest.approx(fp32, rel=0.01) and losses(run) != pytest.approx(fp32, abs=1e-5)


def test_fp16_overflows_are_skipped_and_lower_the_scale(corners):
    lines = events(corners.runs / "fp16", "train")
    skipped = sum(line["skipped_steps"] for line in lines)
    assert 0 < skipped < len(lines) and lines[-1]["loss_scale"] == 65536 / 2**skipped


@pytest.mark.parametrize(
    "name", ["recomputed", "attention", "frozen", "poisoned", "one", "seven", "momentum", "packed"]
)
def test_each_case_matches_one_process(corners, single, name):
    assert_close_runs(corners.runs / name, single / name)


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(corners):
    assert sum(line["skipped_steps"] for line in events(corners.runs / "poisoned", "train")) == 3
    assert corners.results["poisoned"].err.count("train-5") == 3


def test_a_file_that_fails_on_one_rank_is_named_and_the_ranks_stay_in_step(corners):
    assert corners.results["packed"].err.count("failing.jsonl:2: failing/1.wav holds samples that are NaN") == 2
    assert [line["utterances"] for line in events(corners.runs / "packed", "epoch")] == [22 + 12 + 3] * 2


def test_each_clip_counts_once_though_ranks_run_short(corners):
    for name, clips in (("one", 1), ("seven", 7)):
        assert {line["utterances"] for line in events(corners.runs / name) if "utterances" in line} == {clips}


def test_excluded_and_tied_tensors_stay_out_of_the_shards(corners, single):
    assert not any(name.startswith(("front.", "head.")) for name in tensors(corners.runs / "frozen"))
    assert state(corners.runs / "frozen")["excluded"]["digest"] == state(single / "frozen")["excluded"]["digest"]


def assert_stopped_and_resumed(launch, name):
    assert f"Stopped by SIGTERM and saved at step {BROKEN[name]}" in launch.results[f"{name}-stopped"].out
    assert_identical(launch.runs / f"{name}-broken", launch.runs / name)


def test_a_signal_to_one_rank_stops_all_and_the_resume_changes_no_bit(launch):
    assert_stopped_and_resumed(launch, "micro")


@pytest.mark.parametrize("name", [name for name in CORNERS if name in BROKEN])
def test_a_corner_case_resumes_with_no_bit_changed(corners, name):
    assert_stopped_and_resumed(corners, name)


def test_one_process_goes_on_from_its_checkpoint(launch, single, tmp_path):
    command("resume", "--ckpt", launch.runs / "left", "--set", "output_dir=here")
    command("average-best", "here", "-n", 2)
    assert_close_runs(tmp_path / "here", single / "micro")


def test_one_process_goes_on_in_the_middle_of_its_shards(corners, single, tmp_path):
    command("resume", "--ckpt", corners.runs / "shards", *TOY_CODE, "--set", "output_dir=shards")
    assert_close_runs(tmp_path / "shards", single / "packed")


def test_ranks_decode_what_one_process_does(launch, single, tmp_path):
    wanted = json.loads(
        command("evaluate", single / "talker", single.parent / "valid.jsonl", "--json", "--hyp", "h").out
    )
    scores = json.loads(launch.results["evaluate"].out)
    for name in ("by_speaker", "by_length", "wer_interval", "cer_interval", "mer_interval"):
        assert scores.pop(name) == wanted.pop(name)
    assert scores == pytest.approx(wanted, abs=1e-5)
    assert (launch.runs / "hypotheses.jsonl").read_text() == (tmp_path / "h").read_text()
    (tested,), (alone,) = events(launch.runs / "micro", "test"), events(single / "micro", "test")
    assert tested.pop("steps") == alone.pop("steps") and tested == pytest.approx(alone, abs=1e-4)


def test_a_launcher_setting_that_conflicts_with_the_job_is_refused_by_name(launch):
    assert "mixed_precision = fp16, but the job's train.precision is bf16" in launch.results["precision"].err
    assert "gradient_accumulation_steps = 5, but the job's train.accumulate is 2" in launch.results["accumulation"].err
    assert not (launch.runs / "no").exists()


@pytest.mark.matrix
@pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"), reason="older cores never send linear layers through oneDNN"
)
@pytest.mark.parametrize("config", ["fsdp", "zero3"])
def test_sharded_layers_that_are_large_enough_for_onednn_give_the_losses_of_one_process(tmp_path, config):
    wide = {"model.width": 128, "model.feed_forward": 8192, "train.precision": "fp32"}
    job = write_job(tmp_path, {**wide, "train.epochs": 1, "train.batches_per_step": 2}, "wide.toml")
    command("train", job, *sets({"output_dir": tmp_path / "single"}))
    run_on_ranks(
        tmp_path, config, {"wide": train(config, "wide", "wide")}, environment={"ATEN_CPU_CAPABILITY": "avx512"}
    )
    assert losses(tmp_path / config / "wide") == pytest.approx(losses(tmp_path / "single"), rel=1e-4)
