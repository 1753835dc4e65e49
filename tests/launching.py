"""Runs commands in real processes and on real ranks. A launch is slow, so `run_on_ranks` runs many commands in one."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from accel_asr.engine.base import Engine
from tests.support import ROOT, Result, command, events

BIN = Path(sys.executable).parent
ENVIRONMENT = {
    "ACCELERATE_USE_CPU": "false",
    "PYTHONPATH": str(ROOT),
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
DIRECTLY = [sys.executable, "-m", "accel_asr"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(config, ranks=2, *more, port=None, module="accel_asr"):
    path = config if isinstance(config, Path) else ROOT / "accelerate_configs" / f"{config}.yaml"
    options = ["--config_file", path, "--num_processes", ranks, "--main_process_port", port or free_port(), *more]
    return [BIN / "accelerate", "launch", *options, "-m", module]


class Process:
    """A command in a process group of its own. Leaving the block ends it and whatever it started."""

    def __init__(self, words, folder, environment=None):
        self.log = folder / f"output-{uuid.uuid4().hex[:6]}.txt"
        self._descendants = set()
        with self.log.open("wb") as output:
            self.popen = subprocess.Popen(
                [str(word) for word in words],
                cwd=folder,
                env={**os.environ, **ENVIRONMENT, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.popen.kill()
        self.popen.wait()

    @property
    def text(self):
        return self.log.read_text(errors="replace")

    def survivors(self):
        """The descendants that are alive, also those that have lost their parent since they were last seen."""
        if self.popen.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._descendants |= set(psutil.Process(self.popen.pid).children(recursive=True))
        alive = []
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def rank(self, number):
        children = psutil.Process(self.popen.pid).children()
        return next(child for child in children if child.environ().get("RANK") == str(number))

    def until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while True:
            ended = self.popen.poll() is not None and not self.survivors()
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                if condition():
                    self.survivors()
                    return
            assert not ended and time.monotonic() < deadline, self.text
            time.sleep(0.05)

    def until_training(self, run, past=2):
        self.until(lambda: any(line["step"] > past for line in events(run, "train")))

    def wait(self, seconds=600):
        """Waits until the command has ended and left no process behind, and returns its exit code."""
        self.until(lambda: self.popen.poll() is not None and not self.survivors(), seconds)
        return self.popen.returncode


@dataclass
class RankResult(Result):
    optimizer_bytes: int = 0  # held by rank 0 at the end


def task(*arguments, stop_at=None, environment=None):
    return {
        "arguments": [str(argument) for argument in arguments],
        "stop_at": stop_at,
        "environment": environment or {},
    }


def run_on_ranks(folder, config, tasks, ranks=2, environment=None, module="tests.launching"):
    """Run the named tasks one after another in one launch. Returns what rank 0 saw of each."""
    plan = folder / f"plan-{uuid.uuid4().hex[:6]}.json"
    plan.write_text(json.dumps(tasks))
    with Process([*launcher(config, ranks, module=module), plan], folder, environment) as process:
        assert process.wait() == 0, process.text
    by_rank = [json.loads(plan.with_suffix(f".{rank}").read_text()) for rank in range(ranks)]
    for name in tasks:
        assert len({results[name]["code"] for results in by_rank}) == 1, f"the ranks ended {name} differently"
    assert all(result["out"] == "" for results in by_rank[1:] for result in results.values()), "only rank 0 may print"
    return {name: RankResult(**result) for name, result in by_rank[0].items()}


def _run_tasks(plan):
    results, release, rank = {}, Engine.release, int(os.environ.get("RANK", 0))
    for name, planned in json.loads(plan.read_text()).items():
        optimizer_bytes = []

        def measured(engine, sizes=optimizer_bytes):
            if hasattr(engine, "optimizer"):
                sizes.append(engine.optimizer_bytes)
            release(engine)

        with (
            mock.patch.dict(os.environ, planned["environment"]),
            mock.patch.object(Engine, "release", measured),
            mock.patch("accel_asr.cli.exiting._SECONDS_FOR_THE_MAIN_RANK", 0),
        ):
            # Only the last rank gets the signal; the others must learn of it.
            stop_at = planned["stop_at"] if rank == int(os.environ.get("WORLD_SIZE", 1)) - 1 else None
            result = command(*planned["arguments"], expect=None, stop_at=stop_at)
        results[name] = {**vars(result), "optimizer_bytes": max(optimizer_bytes, default=0)}
        print(name, result.code, result.text, flush=True)
    plan.with_suffix(f".{rank}").write_text(json.dumps(results))


if __name__ == "__main__":
    _run_tasks(Path(sys.argv[1]))
    os._exit(0)
