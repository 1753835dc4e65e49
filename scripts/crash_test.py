"""Kills a job again and again at random moments, and checks that its result is that of an unbroken run, bit for bit.

    python -m scripts.crash_test --kills 50 --ranks 1 --ranks 2

Every process of the job gets SIGKILL. Two kills in five are aimed at a save in progress.
"""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
import typer

from accel_asr.run_dir.layout import RunDir
from scripts import tones

_DDP_CONFIG = Path(__file__).parent.parent / "accelerate_configs" / "ddp.yaml"
_TIMING_FIELDS = ("audio_seconds_per_second", "data_wait", "seconds")  # of the metrics; they differ between any runs
_PHASES = ("saving", "saving", "training", "training", "starting")  # the kills are aimed at these in turn

_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.002
_MAX_EPOCHS_BEFORE_A_KILL = 2.5
_MAX_SECONDS_INTO_A_SAVE = 0.01
_MAX_ERROR_CHARACTERS = 4000  # of a failed job's output
_JOB = """\
output_dir = "unbroken"
[data]
train = "train.jsonl"
valid = "valid.jsonl"
test = "valid.jsonl"
batch_seconds = 3
workers = 1
[model]
layers = 2
[augment]
noise = "noise.jsonl"
reverb = 0.3
telephone = 0.2
[train]
epochs = {epochs}
batches_per_step = 2
log_every = 4
threads = 1
[checkpoint]
every = 3
keep_best = 3
max_shard_size = "1MB"
"""


def _read_metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in RunDir(run).metrics_file.read_text().splitlines()]


def comparable_metrics(run: Path) -> list[dict[str, Any]]:
    """Returns the metrics that a resumed run must repeat: all lines but those of `start`, without their timings."""
    lines = [line for line in _read_metrics(run) if line["event"] != "start"]
    return [{key: value for key, value in line.items() if key not in _TIMING_FIELDS} for line in lines]


def _list_tensor_files(run: Path) -> set[Path]:
    return {path.relative_to(run) for path in run.rglob("*.safetensors")}


def find_differences(run: Path, unbroken: Path) -> list[str]:
    """Compares the metrics and every byte of every tensor file of two runs, and returns a line for each difference."""
    files = _list_tensor_files(run)
    unbroken_files = _list_tensor_files(unbroken)
    differences = [f"{path} is in one run only" for path in sorted(files ^ unbroken_files)]
    for path in sorted(files & unbroken_files):
        if (run / path).read_bytes() != (unbroken / path).read_bytes():
            differences.append(f"{path} differs")
    differences += [f"{path} was left behind" for path in run.rglob(".tmp-*")]
    if comparable_metrics(run) != comparable_metrics(unbroken):
        differences.append("metrics.jsonl differs")
    return differences


def _count_events(run: Path, event: str) -> int:
    """Returns how many lines of this kind the run's metrics have. The last line may be half written."""
    try:
        return RunDir(run).metrics_file.read_text().count(f'"event": "{event}"')
    except FileNotFoundError:
        return 0


def _is_saving(run: Path) -> bool:
    return any(RunDir(run).checkpoints.glob(".tmp-*"))


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _address, port = probe.getsockname()
        return port


def _kill_all(processes: list[psutil.Process]) -> None:
    # All are frozen first, so that none sees another die and gets the chance to save.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class TrainCommand:
    """One `accel-asr train` on the CPU, which begins or resumes `run`. It is running when the constructor returns."""

    def __init__(self, job: Path, run: Path, ranks: int) -> None:
        words = [sys.executable]
        if ranks > 1:
            words += ["-m", "accelerate.commands.launch", "--config_file", str(_DDP_CONFIG)]
            words += ["--num_processes", str(ranks), "--main_process_port", str(_find_free_port())]
        words += ["-m", "accel_asr", "train", str(job), "--set", f"output_dir={run}"]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        self._output_file = job.with_name("output.txt")
        with self._output_file.open("ab") as output:
            self._process = subprocess.Popen(words, stdout=output, stderr=output, env=environment)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def list_processes(self) -> list[psutil.Process]:
        """Returns the command's process and all its descendants, such as ranks and loader workers."""
        if self.has_ended:
            return []
        try:
            parent = psutil.Process(self._process.pid)
            return [*parent.children(recursive=True), parent]
        except psutil.NoSuchProcess:
            return []

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits until the condition holds or the command ends."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not self.has_ended and not condition():
            if time.monotonic() > deadline:
                _kill_all(self.list_processes())
                raise SystemExit("The job hangs.")
            time.sleep(_POLL_SECONDS)

    def wait_for_success(self) -> None:
        """Waits until the command ends, and exits with the end of its output if it has failed."""
        if self._process.wait(_TIMEOUT_SECONDS) != 0:
            raise SystemExit(f"The job failed:\n{self._output_file.read_text()[-_MAX_ERROR_CHARACTERS:]}")

    def kill(self, processes: list[psutil.Process]) -> None:
        """Kills what `list_processes` returned, and waits until the command is gone."""
        _kill_all(processes)
        self._process.wait()


class Pace(NamedTuple):
    """How fast the job runs on this machine."""

    startup_seconds: float  # from the command's start until training begins
    epoch_seconds: float


def _train_unbroken(job: Path, run: Path, ranks: int) -> Pace:
    command = TrainCommand(job, run, ranks)
    began = time.monotonic()
    command.wait_until(lambda: _count_events(run, "start") > 0)
    startup_seconds = time.monotonic() - began
    command.wait_for_success()
    training_seconds = time.monotonic() - began - startup_seconds
    return Pace(startup_seconds, training_seconds / _count_events(run, "epoch"))


class Killer:
    """Starts one run again and again, and kills it each time at a random moment."""

    def __init__(self, job: Path, run: Path, ranks: int, pace: Pace, seed: int) -> None:
        self._job = job
        self._run = run
        self._ranks = ranks
        self._pace = pace
        self._random = random.Random(seed)

    def kill_repeatedly(self, kills: int) -> Counter[str]:
        """Returns how many of the kills hit the run in each phase."""
        aims = [_PHASES[number % len(_PHASES)] for number in range(kills)]
        hits = Counter[str]()
        for aim in self._random.sample(aims, kills):
            phase = self._start_and_kill(aim)
            if phase is None:
                raise SystemExit(f"The job ended after only {hits.total()} kills.")
            hits[phase] += 1
        return hits

    def _start_and_kill(self, aim: str) -> str | None:
        """Aims a kill at one phase. Returns the phase that it really hit, or None if the run finished first."""
        run = self._run
        earlier_starts = _count_events(run, "start")
        command = TrainCommand(self._job, run, self._ranks)
        if aim == "starting":  # the kill comes in the second half of the start-up
            time.sleep(self._random.uniform(0.5, 1) * self._pace.startup_seconds)
        else:
            command.wait_until(lambda: _count_events(run, "start") > earlier_starts)
            time.sleep(self._random.uniform(0, _MAX_EPOCHS_BEFORE_A_KILL) * self._pace.epoch_seconds)
        processes = command.list_processes()  # ahead of time, since this could take longer than a save
        if aim == "saving":
            command.wait_until(lambda: _is_saving(run))
            time.sleep(self._random.uniform(0, _MAX_SECONDS_INTO_A_SAVE))
        if command.has_ended:
            command.wait_for_success()
            return None
        command.kill(processes)
        if _count_events(run, "start") == earlier_starts:
            return "starting"
        return "saving" if _is_saving(run) else "training"


def crash_test(folder: Path, ranks: int, kills: int, seed: int) -> Counter[str]:
    """Trains an unbroken run and a killed one in `folder`, and exits if they differ.

    Returns how many kills hit the job while it was starting, training and saving.
    """
    for split, clips in (("train", 40), ("valid", 6), ("noise", 3)):
        tones.write_corpus(folder / f"{split}.jsonl", tones.texts(clips, seed=clips))
    job = folder / "job.toml"
    job.write_text(_JOB.format(epochs=3 * kills + 4))  # long enough to outlast the kills, even on a fast machine
    unbroken = folder / "unbroken"
    killed = folder / "killed"

    pace = _train_unbroken(job, unbroken, ranks)
    hits = Killer(job, killed, ranks, pace, seed).kill_repeatedly(kills)
    TrainCommand(job, killed, ranks).wait_for_success()

    differences = find_differences(killed, unbroken)
    world_sizes = {line.get("world_size", ranks) for line in _read_metrics(killed)}
    differences += [f"it ran on {size} ranks" for size in world_sizes - {ranks}]
    if differences:
        raise SystemExit("\n".join([f"The killed run in {killed} is not the unbroken one:", *differences]))
    return hits


def main(
    kills: int = 50,
    ranks: Annotated[list[int] | None, typer.Option(help="Default: 1, then 2.")] = None,
    seed: int = 0,
    keep: Annotated[Path | None, typer.Option(help="A new folder to keep the runs in.")] = None,
) -> None:
    """Runs the crash test once for each number of ranks."""
    for count in ranks or [1, 2]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (keep or Path(temporary)).absolute() / f"ranks-{count}"
            hits = crash_test(folder, count, kills, seed)
        print(f"{count} rank(s): identical after {hits.total()} kills ({dict(hits)})", flush=True)


if __name__ == "__main__":
    typer.run(main)
