"""Two launchers on loopback as two machines, and ranks that die or stall."""

import contextlib
import signal
import time

import pytest

from tests.launching import Process, free_port, launcher
from tests.support import command, events, losses, toy_job, write_job


@contextlib.contextmanager
def two_machines(folders, *arguments, config="multi-node", more=()):
    port = free_port()
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Process([*launcher(config, 2, "--machine_rank", rank, *more, port=port), *arguments], folder)
            )
            for rank, folder in enumerate(folders)
        ]


@pytest.mark.parametrize(
    "config", ["multi-node", *(pytest.param(name, marks=pytest.mark.matrix) for name in ("fsdp", "zero3"))]
)
def test_two_launchers_train_as_two_machines(tmp_path, config):
    job = write_job(tmp_path, {"train.batches_per_step": 2, "log.trackers": ["tensorboard"]})
    flags = [] if config == "multi-node" else ["--num_machines", 2, "--main_process_ip", "127.0.0.1"]
    with two_machines([tmp_path] * 2, "train", job, config=config, more=flags) as (main, other):
        assert (main.wait(), other.wait()) == (0, 0), main.text + other.text
    assert "Finished at step 12" in main.text and "step" not in other.text
    engine = {"multi-node": "ddp", "zero3": "deepspeed"}.get(config, config)
    assert [(line["engine"], line["world_size"]) for line in events(tmp_path / "run", "start")] == [(engine, 2)]
    assert len(list((tmp_path / "run/tensorboard").iterdir())) == 1
    command("train", job, "--set", "output_dir=single")
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "single"), abs=1e-4)


@pytest.mark.matrix
def test_a_folder_that_is_not_shared_is_refused_at_the_start(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        write_job(folder)
    # The same path, which leads to each machine's own disk.
    with two_machines(folders, "train", "job.toml", "--set", "output_dir=/proc/self/cwd/run") as machines:
        for machine in machines:
            assert machine.wait() != 0 and "is not shared: rank 1 cannot see" in machine.text
    assert not (folders[0] / "run").exists()


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (signal.SIGKILL, "rank 0 lost another rank"),
        pytest.param(signal.SIGSTOP, "train.stall_minutes = 0.08, so one has stalled", marks=pytest.mark.matrix),
    ],
)
def test_when_a_rank_dies_or_stalls_the_other_stops_but_slow_preparing_is_no_stall(tmp_path, number, message):
    fit_seconds = 6.0 if number == signal.SIGSTOP else 0.0
    settings = {"train.stall_minutes": 0.08, "model.fit_seconds": fit_seconds, "train.epochs": 200}
    job = toy_job(tmp_path, settings | {"model.step_seconds": 0.05})
    with two_machines([tmp_path] * 2, "train", job) as (main, other):
        main.until_training(tmp_path / "run", 5)
        other.survivors()
        other.rank(1).send_signal(number)
        sent = time.monotonic()
        assert main.wait() != 0 and message in main.text, main.text
        assert time.monotonic() - sent < 20


@pytest.mark.matrix
def test_a_sharded_save_that_outlasts_the_stall_limit_is_no_stall(tmp_path):
    job = toy_job(tmp_path, {"train.stall_minutes": 0.1, "train.epochs": 1, "data.valid": None})
    with Process([*launcher("fsdp", module="tests.engine.slow_disk"), "train", job], tmp_path) as process:
        assert process.wait() == 0, process.text
    assert events(tmp_path / "run", "train")[-1]["step"] == 4
