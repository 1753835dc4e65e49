"""Loader workers where shared memory is short, and off the main thread."""

import shlex
import subprocess
import threading
from unittest import mock

import pytest
import torch

import accel_asr
from accel_asr.data.sampling import transport
from accel_asr.data.sampling.batches import Batch, TrainingBatches
from tests.launching import DIRECTLY, Process
from tests.support import assert_identical, command, sets, toy_job


def private_shm_prefix(size):
    """Returns the words to put before a command so that it gets its own /dev/shm of this size."""
    script = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run(shlex.join([*words, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("this machine does not let a process mount a /dev/shm of its own")
    return words


@pytest.mark.parametrize(
    ("size", "effect"), [("128k", "use pipes"), pytest.param("4k", "cannot start", marks=pytest.mark.matrix)]
)
def test_with_a_tiny_dev_shm_the_run_is_the_same_and_the_fix_is_named(finished, tmp_path, size, effect):
    train = [*DIRECTLY, "train", "job.toml", *sets({"output_dir": "small", "data.workers": 2})]
    with Process([*private_shm_prefix(size), *train], tmp_path) as process:
        assert process.wait(90) == 0 and effect in process.text and "--shm-size" in process.text, process.text
    assert_identical(tmp_path / "small", finished)


def test_shared_memory_that_runs_out_after_the_check_loses_no_micro_batch(finished, tmp_path):
    full = RuntimeError("unable to allocate shared memory(shm) for file: No space left on device (28)")
    with mock.patch.object(torch.UntypedStorage, "_share_fd_cpu_", side_effect=full):
        command("train", "job.toml", *sets({"output_dir": "full", "data.workers": 2}))
    assert_identical(tmp_path / "full", finished)


def test_a_micro_batch_goes_through_shared_memory_where_there_is_room():
    batch = Batch(None, {"waves": torch.zeros(100_000)}, 1)
    with mock.patch.object(transport, "free_shared_memory", return_value=1000):
        assert len(transport.pickle_batch(batch).content) > 400_000
    with mock.patch.object(transport, "free_shared_memory", return_value=10**9):
        assert len(transport.pickle_batch(batch).content) < 2000


def test_a_micro_batch_that_cannot_be_pickled_is_an_error_and_no_hang(tmp_path):
    def with_a_lock(batches, plan):
        return Batch(plan, {"lock": threading.Lock()}, 1)

    with (
        mock.patch.object(TrainingBatches, "__getitem__", with_a_lock),
        pytest.raises(TypeError, match="cannot pickle"),
    ):
        command("train", toy_job(tmp_path, {"data.workers": 1}))


def test_training_with_workers_works_off_the_main_thread(finished, tmp_path):
    job = accel_asr.load_job("job.toml", {"output_dir": "threaded", "data.workers": 1})
    thread = threading.Thread(target=accel_asr.train, args=(job,))
    thread.start()
    thread.join()
    assert_identical(tmp_path / "threaded", finished)
