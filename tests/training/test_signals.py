"""Real signals to real processes. Each test passes one run from launch to launch, and it must end as if unbroken."""

import os
import signal
import subprocess
import time

import pytest

from scripts.crash_test import crash_test
from tests.launching import BIN, DIRECTLY, ENVIRONMENT, Process, launcher
from tests.support import (
    ROOT,
    TOY_CODE,
    assert_identical,
    command,
    edit_rows,
    events,
    refused,
    saved_steps,
    sets,
    state,
    status,
    toy_job,
)

SLOW = {"model.step_seconds": 0.1, "train.epochs": 30, "train.batches_per_step": 2, "data.workers": 1}
matrix = pytest.mark.matrix


def assert_ends_as_if_unbroken(folder):
    fast = sets({"model.step_seconds": 0, "data.workers": 0})
    command("resume", "--ckpt", folder / "run", *TOY_CODE, *fast)
    command("train", folder / "job.toml", "--set", f"output_dir={folder / 'unbroken'}", *fast)
    assert_identical(folder / "run", folder / "unbroken")


def assert_saved_and_stopped(process, run, why):
    step = events(run, "train")[-1]["step"]
    assert state(run)["step"] == step and status(run) == "stopped", process.text
    assert f"Stopped by {why} and saved at step {step}" in process.text and f"resume --ckpt {run}" in process.text


def last_step(run):
    return state(run)["step"] if (run / "checkpoints").exists() else 0


@matrix
def test_each_signal_saves_and_stops_also_when_the_whole_group_gets_it(tmp_path):
    job, run = toy_job(tmp_path, SLOW), tmp_path / "run"
    for number, send in [(signal.SIGTERM, os.killpg), (signal.SIGINT, os.killpg), (signal.SIGUSR1, os.kill)]:
        past = last_step(run)
        with Process([*DIRECTLY, "train", job], tmp_path) as process:
            process.until_training(run, past)
            assert len(process.survivors()) == 1, "the loader's worker"
            send(process.popen.pid, number)
            assert process.wait() == 75 and "Traceback" not in process.text
        assert_saved_and_stopped(process, run, number.name)
    assert_ends_as_if_unbroken(tmp_path)


def test_a_live_run_is_locked_and_a_killed_one_is_not(tmp_path):
    job, run = toy_job(tmp_path, SLOW), tmp_path / "run"
    with Process([*DIRECTLY, "train", job], tmp_path) as process:
        process.until_training(run, 5)
        assert "another process is training there" in refused("train", job)
        assert status(run) == "running"
        process.popen.kill()
        assert process.wait(20) == -signal.SIGKILL  # which also waits for the worker to go
    assert_ends_as_if_unbroken(tmp_path)


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    job, run = toy_job(tmp_path, SLOW | {"model.step_seconds": 300, "train.try_batches": False}), tmp_path / "run"
    with Process([*DIRECTLY, "train", job], tmp_path) as process:
        process.until(lambda: events(run, "start") and process.survivors())
        os.killpg(process.popen.pid, signal.SIGINT)
        process.until(lambda: "Press Ctrl-C again" in process.text)
        os.killpg(process.popen.pid, signal.SIGINT)
        assert process.wait(20) == 75 and "Stopped at once" in process.text


@matrix
def test_on_several_ranks_a_third_ctrl_c_stops_at_once(tmp_path):
    job, run = toy_job(tmp_path, SLOW | {"model.step_seconds": 300, "train.try_batches": False}), tmp_path / "run"
    with Process([*launcher("ddp"), "train", job], tmp_path) as process:
        process.until(lambda: events(run, "start") and len(process.survivors()) >= 4)
        os.killpg(process.popen.pid, signal.SIGINT)
        process.until(lambda: "Press Ctrl-C twice more" in process.text)
        for _ in range(2):
            time.sleep(1)  # signals that come too close together are merged
            os.killpg(process.popen.pid, signal.SIGINT)
        assert process.wait(20) != 0 and "can resume from its last checkpoint" in process.text


@matrix
def test_the_stop_file_cuts_a_validation_short_and_the_resume_repeats_it(tmp_path):
    job, run = toy_job(tmp_path, {"data.batch_size": 1, "train.epochs": 1}), tmp_path / "run"
    edit_rows(tmp_path / "valid.jsonl", lambda rows: [row | {"sleep": 0.6} for row in rows])
    with Process([*DIRECTLY, "train", job], tmp_path) as process:
        process.until(lambda: events(run, "epoch"))
        (run / "STOP").touch()
        assert process.wait() == 75
    assert_saved_and_stopped(process, run, "the stop file")
    assert not events(run, "valid") and not (run / "STOP").exists()
    (run / "STOP").touch()
    os.utime(run / "STOP", (0, 0))  # left from before this process
    command("train", job)
    assert [line["step"] for line in events(run, "valid")] == saved_steps(run) == [22]
    assert state(run)["scores"]["loss"] == events(run, "valid")[0]["loss"]


def test_even_the_shortest_max_hours_gets_a_run_to_its_end(tmp_path):
    settings = {"train.epochs": 2, "train.accumulate": 4, "data.test": "valid.jsonl", "model.step_seconds": 0.08}
    job, codes = toy_job(tmp_path, settings | {"train.max_hours": 1e-9}), []
    while 0 not in codes and len(codes) < 10:
        result = command("train", job, expect=None)
        codes.append(result.code)
        assert ("Stopped by train.max_hours" in result.out) == (result.code == 75)
    assert codes == [75] * 4 + [0]
    command("train", toy_job(tmp_path, settings | {"output_dir": "unbroken"}))
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("config", "number", "target", "why"),
    [
        ("single", signal.SIGKILL, "launcher", "the launcher's exit"),
        ("ddp", None, "stop file", "the stop file"),
        pytest.param("single", None, "stop file", "the stop file", marks=matrix),
        pytest.param("ddp", signal.SIGTERM, "group", "SIGTERM", marks=matrix),
        pytest.param("ddp", signal.SIGTERM, "rank 1", "SIGTERM", marks=matrix),
        pytest.param("ddp", signal.SIGUSR1, "launcher", "the launcher's exit", marks=matrix),
        pytest.param("single", signal.SIGTERM, "launcher", "SIGTERM", marks=matrix),
        pytest.param("single", signal.SIGINT, "group", "SIGINT", marks=matrix),
        pytest.param("ddp", signal.SIGINT, "group", "SIGINT", marks=matrix),
        pytest.param("ddp", signal.SIGUSR1, "rank 1", "SIGUSR1", marks=matrix),
        pytest.param("fsdp", signal.SIGTERM, "launcher", "SIGTERM", marks=matrix),
        pytest.param("zero3", signal.SIGTERM, "group", "SIGTERM", marks=matrix),
    ],
)
def test_under_a_launcher_all_ranks_save_and_none_outlives_it(tmp_path, config, number, target, why):
    job, run, ranks = toy_job(tmp_path, SLOW), tmp_path / "run", 1 if config == "single" else 2
    with Process([*launcher(config, ranks), "train", job], tmp_path) as process:
        process.until_training(run)
        assert len(process.survivors()) >= 2 * ranks, "each rank and its worker"
        pid = process.rank(1).pid if target == "rank 1" else process.popen.pid
        if target == "stop file":
            (run / "STOP").touch()
        else:
            (os.killpg if target == "group" else os.kill)(pid, number)
        assert process.wait(60) in (143, 130, -number if number else 143)
    assert f"resume --ckpt {run}" in process.text.splitlines()[-1], process.text
    assert "Traceback" not in process.text
    assert events(run, "start")[0]["world_size"] == ranks
    assert_saved_and_stopped(process, run, why)


@pytest.mark.parametrize(("ranks", "kills"), [(1, 3), pytest.param(2, 2, marks=matrix)])
def test_kills_at_random_moments_change_nothing(tmp_path, ranks, kills):
    assert crash_test(tmp_path, ranks, kills, seed=0).total() == kills


@matrix
def test_the_sbatch_template_requeues_a_stopped_run_and_no_other(tmp_path):
    job, run = toy_job(tmp_path, SLOW | {"train.epochs": 8, "data.workers": 0}), tmp_path / "run"
    (stubs := tmp_path / "bin").mkdir()
    for name, body in {
        "srun": 'while [[ $1 == -* ]]; do shift; done; SLURM_NODEID=0 exec "$@"',
        "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" >> requeued; fi',
    }.items():
        (stubs / name).write_text(f"#!/bin/bash\n{body}\n")
        (stubs / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "77", "SLURM_NNODES": "1", "SLURM_GPUS_ON_NODE": "1", "SLURM_JOB_NODELIST": "here"}
    environment = {**slurm, "PATH": f"{stubs}:{BIN}:{os.environ['PATH']}"}
    script = ["bash", ROOT / "scripts/train.sbatch", job, run, ROOT / "accelerate_configs/single.yaml"]
    with Process(script, tmp_path, environment) as process:
        process.until_training(run)
        process.popen.send_signal(signal.SIGUSR1)
        assert process.wait() == 0, process.text
    assert_saved_and_stopped(process, run, "the stop file")
    assert (tmp_path / "requeued").read_text() == "requeue 77\n"

    environment = {**os.environ, **ENVIRONMENT, **environment}
    sound = job.read_text()
    for text, code, wanted in [(sound + "mistake", 1, "stopped"), (sound, 0, "finished")]:
        job.write_text(text)
        assert subprocess.run(script, env=environment, capture_output=True).returncode == code
        assert status(run) == wanted and (tmp_path / "requeued").read_text() == "requeue 77\n"
