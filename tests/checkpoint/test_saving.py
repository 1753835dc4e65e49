import contextlib
import errno
import json
import resource
import shutil
import threading
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from accel_asr.checkpoint import saver
from accel_asr.models.weights import streaming
from accel_asr.training.loop import Loop
from tests.support import (
    assert_identical,
    checkpoints,
    command,
    events,
    flip_a_bit,
    refused,
    saved_steps,
    sets,
    snapshot,
    status,
    tensors,
    toy_job,
)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


def change_the_position(path):
    path.write_text(path.read_text().replace('"position": 3', '"position": 4'))


DAMAGE = [
    ("model.safetensors", flip_a_bit),
    ("optimizer.safetensors", truncate),
    ("vocabulary.json", lambda path: path.unlink()),
    ("state.json", truncate),
    ("state.json", change_the_position),
    ("state.json", lambda path: path.unlink()),
]


@pytest.mark.parametrize(("name", "damage"), DAMAGE)
def test_a_damaged_checkpoint_is_named_set_aside_and_skipped(finished, tmp_path, name, damage):
    command("train", "job.toml", "--set", "output_dir=hit", stop_at=11)
    damage(tmp_path / "hit/checkpoints/step-00000011" / name)
    before = snapshot(tmp_path / "hit")
    assert f"step-00000011/{name} is" in refused("resume", "--ckpt", "hit/checkpoints/step-00000011")
    assert snapshot(tmp_path / "hit") == before
    warning = command("resume", "--ckpt", "hit").err
    assert f"step-00000011/{name} is" in warning and "set aside" in warning and "from step 8" in warning
    assert (tmp_path / "hit/damaged/step-00000011/job.toml").exists()
    assert_identical(tmp_path / "hit", finished)


def test_a_run_with_no_undamaged_checkpoint_is_left_as_it_is(finished):
    for path in checkpoints(finished):
        flip_a_bit(path / "model.safetensors")
    before = snapshot(finished)
    assert refused("resume", "--ckpt", "run").count("model.safetensors is damaged") == 3
    assert "step-00000008/model.safetensors is damaged" in refused("evaluate", checkpoints(finished)[0], "valid.jsonl")
    assert snapshot(finished) == before


def test_a_newer_format_is_refused_and_not_taken_for_damage(finished):
    path = checkpoints(finished)[-1] / "state.json"
    path.write_text(json.dumps({"format_version": 2}))
    for arguments in (["resume", "--ckpt", "run"], ["average-best", "run"], ["evaluate", path.parent, "valid.jsonl"]):
        assert "format version 2, and this release reads up to 1. Upgrade" in refused(*arguments)
    assert saved_steps(finished) == [8, 16, 24]


def test_small_shards_have_an_index_and_resume_alike(finished, tmp_path):
    command("train", "job.toml", *sets({"output_dir": "small", "checkpoint.max_shard_size": "8KB"}), stop_at=5)
    command("resume", "--ckpt", "small")
    assert_identical(tmp_path / "small", finished)
    folder = checkpoints(tmp_path / "small")[-1]
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(index) == set(tensors(folder)) and len(set(index.values())) > 4
    for file in set(index.values()):
        shard = load_file(folder / file)
        assert set(shard) == {name for name in index if index[name] == file}
        assert sum(tensor.nbytes for tensor in shard.values()) <= 8000
        assert (folder / file).stat().st_mode == (folder / "state.json").stat().st_mode


@contextlib.contextmanager
def during_steps(steps, fault):
    """`fault` is a context manager, held from before the first of the steps until the save of the last is over."""
    train_step = Loop.train_step
    with contextlib.ExitStack() as stack:

        def faulty(loop, *arguments):
            loop.saver._wait_for_background_save()
            if loop.state.step == steps.start:
                stack.enter_context(fault)
            if loop.state.step == steps.stop:
                stack.close()
            return train_step(loop, *arguments)

        with mock.patch.object(Loop, "train_step", faulty):
            yield


@contextlib.contextmanager
def file_size_limit(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


FAULTS = {
    "room for the weights only": lambda: file_size_limit(70_000),
    "no room for a log line": lambda: file_size_limit(10),
    "no permission": lambda: mock.patch("pathlib.Path.mkdir", side_effect=PermissionError(errno.EACCES, "Denied")),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's writer
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_save_warns_prunes_nothing_and_is_tried_again(finished, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(saver, "RETRY_SECONDS", 0)
    run, seen = tmp_path / "full", []

    @contextlib.contextmanager
    def watched():
        with FAULTS[fault]():
            yield
        seen.extend(path.name for path in checkpoints(run))

    changes = {"output_dir": run, "checkpoint.keep_best": 1, "checkpoint.keep_last": 1, "log.trackers": ["tensorboard"]}
    with during_steps(range(12, 18), watched()):
        result = command("train", "job.toml", *sets(changes | {"checkpoint.average_best": 0, "data.test": {}}))
    assert seen == ["step-00000008"]
    assert "Could not save" in result.err and "step-00000016" in result.err
    assert f"Saved {run}/checkpoints/step-00000018" in (run / "train.log").read_text()
    torch.testing.assert_close(tensors(run), tensors(finished), rtol=0, atol=0)
    assert [line["step"] for line in events(run, "train")] == list(range(1, 25))


@pytest.mark.parametrize("stop_at", [None, 20])
def test_a_failed_last_save_is_an_error_and_the_run_resumes(finished, tmp_path, stop_at):
    with during_steps(range(18, 99), file_size_limit(70_000)):
        result = command("train", "job.toml", "--set", "output_dir=full", expect=None, stop_at=stop_at)
    assert result.code == 1 and "That was the last save" in result.err
    assert saved_steps(tmp_path / "full") == [8, 16] and status(tmp_path / "full") == "failed"
    command("resume", "--ckpt", "full")
    assert_identical(tmp_path / "full", finished)


def test_training_goes_on_during_a_save_which_holds_its_own_steps_weights(finished, tmp_path):
    write, train_step = streaming.write_tensors, Loop.train_step
    went_on, writing, concurrent_writes = threading.Event(), [], []

    def slow(*arguments, **keywords):
        writing.append(1)
        concurrent_writes.append(len(writing))
        assert went_on.wait(30)
        write(*arguments, **keywords)
        writing.pop()

    def noting(loop, *arguments):
        if loop.state.step == 16:
            went_on.set()
        return train_step(loop, *arguments)

    with mock.patch.object(streaming, "write_tensors", slow), mock.patch.object(Loop, "train_step", noting):
        command("train", "job.toml", "--set", "output_dir=slow")
    assert max(concurrent_writes) == 1
    for slow_checkpoint, reference in zip(checkpoints(tmp_path / "slow"), checkpoints(finished), strict=True):
        for stem in ("model", "optimizer"):
            torch.testing.assert_close(tensors(slow_checkpoint, stem), tensors(reference, stem), rtol=0, atol=0)


def test_a_host_with_no_room_for_a_copy_saves_shard_by_shard_to_the_same_result(finished, tmp_path):
    with mock.patch.object(saver, "HostBuffers") as buffers, mock.patch.object(saver, "_MAX_HOST_SHARE", 1e-9):
        assert "so saves pause training" in command("train", "job.toml", "--set", "output_dir=direct").out
    buffers.return_value.copy.assert_not_called()
    assert_identical(tmp_path / "direct", finished)


def test_saves_follow_the_clock(tmp_path):
    timed = {
        "checkpoint.every": "0.1 seconds",
        "checkpoint.keep_best": 0,
        "model.step_seconds": 0.11,
        "train.epochs": 1,
    }
    command("train", toy_job(tmp_path, timed))
    assert saved_steps(tmp_path / "run") == list(range(1, 9))


def test_what_a_kill_left_in_the_middle_of_a_save_is_cleared(finished):
    leftover = shutil.copytree(checkpoints(finished)[-1], finished / "checkpoints/.tmp-12345678-step-00000099")
    command("resume", "--ckpt", "run", "--set", "train.epochs=4")
    assert not leftover.exists() and saved_steps(finished) == [8, 16, 24, 32]
