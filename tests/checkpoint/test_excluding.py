"""Frozen, excluded and tied tensors."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support import (
    assert_identical,
    checkpoints,
    command,
    events,
    flip_a_bit,
    refused,
    sets,
    state,
    tensors,
    toy_job,
    write_job,
)

WARM = {"output_dir": "warm", "model.init_from": "run", "model.freeze": "encoder", "data.test": "valid.jsonl"}


@pytest.fixture
def excluding(finished, tmp_path):
    """A run on the frozen, excluded encoder of another, stopped at step 11."""
    command("train", write_job(tmp_path, WARM | {"checkpoint.exclude": "encoder"}, "warm.toml"), stop_at=11)
    return tmp_path / "warm"


def test_excluded_tensors_are_stored_once_and_outlive_their_source(excluding, finished, tmp_path):
    source = tensors(finished)
    command("train", write_job(tmp_path, WARM | {"output_dir": "whole"}, "whole.toml"))
    shutil.rmtree(finished)
    command("resume", "--ckpt", excluding)

    encoder = {name: tensor for name, tensor in source.items() if name.startswith("encoder.")}
    torch.testing.assert_close(tensors(excluding / "base"), encoder, rtol=0, atol=0)
    for folder in (checkpoints(excluding)[-1], excluding / "average"):
        excluded = state(folder)["excluded"]
        assert set(excluded["keys"]) == set(encoder) and excluded["origin"] == str(finished)
        assert set(tensors(folder)) == set(source) - set(encoder)
    assert not any(name.startswith("encoder.") for name in tensors(tmp_path / "whole", "optimizer"))
    torch.testing.assert_close(
        tensors(excluding / "average") | encoder, tensors(tmp_path / "whole/average"), rtol=0, atol=0
    )
    assert events(excluding, "test") == events(tmp_path / "whole", "test")


def uses_of(run):
    return [["evaluate", run, "valid.jsonl"], ["average-best", run], ["resume", "--ckpt", run]]


def test_a_base_that_differs_is_refused(excluding):
    flip_a_bit(excluding / "base/model.safetensors")
    for arguments in uses_of(excluding):
        assert "is not the base that" in refused(*arguments)


def test_a_base_that_is_gone_is_refused_until_it_is_pointed_at(excluding, finished):
    shutil.move(excluding / "base", "elsewhere")
    for arguments in uses_of(excluding):
        assert "--base PATH" in refused(*arguments)
        assert "is not the base that" in refused(*arguments, "--base", checkpoints(finished)[0])
    command("evaluate", excluding, "valid.jsonl", "--base", checkpoints(finished)[-1] / "model.safetensors")
    for arguments in uses_of(excluding):
        command(*arguments, "--base", "elsewhere")
    shutil.rmtree("elsewhere")
    command("evaluate", excluding, "valid.jsonl")


def test_the_base_moves_with_its_run_and_goes_into_a_branch(excluding, tmp_path):
    moved = excluding.rename(tmp_path / "moved")
    command("resume", "--ckpt", checkpoints(moved)[0], "--set", "output_dir=branch")
    command("resume", "--ckpt", moved)
    assert_identical(tmp_path / "branch", moved)
    shutil.rmtree(moved)
    shutil.copytree("branch/average", "model")
    command("evaluate", "model", "valid.jsonl")


def test_excluding_what_is_trained_is_refused_at_the_start(tmp_path):
    job = write_job(tmp_path, {"checkpoint.exclude": "encoder", "model.freeze": "encoder.subsampling"})
    assert "whose training would be lost: encoder.blocks.0" in refused("train", job)
    assert not (tmp_path / "run").exists()


def test_freezing_also_stops_running_statistics(tmp_path):
    job = toy_job(tmp_path, {"model.batch_norm": True})
    command("train", job, "--set", "output_dir=free")
    command("train", job, "--set", "model.freeze=front")
    free, frozen = tensors(tmp_path / "free"), tensors(tmp_path / "run")
    assert free["front.1.num_batches_tracked"] == 24 and free["front.1.running_mean"].any()
    assert frozen["front.1.num_batches_tracked"] == 0 and not frozen["front.1.running_mean"].any()
    parts = {name.split(".")[0] for name in tensors(tmp_path / "run", "optimizer")}
    assert parts == {"front_proj", "blocks", "embedding"}


def test_tied_weights_are_stored_once_and_load_under_either_name(tmp_path):
    job = toy_job(tmp_path, {"train.epochs": 1})
    command("train", job)
    saved = tensors(tmp_path / "run")
    assert "embedding.weight" in saved and "head.weight" not in saved
    tied = saved.pop("embedding.weight")
    save_file(saved | {"head.weight": tied}, "head.safetensors")
    command("train", job, *sets({"output_dir": "warm", "model.init_from": "head.safetensors", "optim.lr": 0}))
    assert torch.equal(tensors(tmp_path / "warm")["embedding.weight"], tied)
    assert events(tmp_path / "warm", "valid")[0]["loss"] == events(tmp_path / "run", "valid")[0]["loss"]
    save_file(saved | {"head.weight": tied, "embedding.weight": tied + 1}, "both.safetensors")
    assert "different values for the tied" in refused(
        "train", job, *sets({"output_dir": "no", "model.init_from": "both.safetensors"})
    )


def test_resume_exclude_restarts_a_part_and_its_optimizer_state_once(finished, tmp_path):
    assert "Lengthen the run" in refused("resume", "--ckpt", "run", "--exclude", "ctc")
    command("train", "job.toml", *sets({"output_dir": "first", "optim.lr": 0}), stop_at=1)
    trained, first = tensors(finished), tensors(tmp_path / "first")
    command("resume", "--ckpt", "run", "--exclude", "ctc", *sets({"train.epochs": 4, "optim.lr": 0}), stop_at=26)
    for name, tensor in tensors(finished).items():
        assert torch.equal(tensor, (first if name.startswith("ctc.") else trained)[name])
    command("resume", "--ckpt", "run")
    moments = tensors(finished, "optimizer")
    assert (moments["ctc.weight.step"], moments["decoder.output.weight.step"]) == (8, 32)
    assert state(finished / "average")["averaged"] == [32] and len(checkpoints(finished)) > 4
