"""Kill a job again and again at random moments, then compare it with an unbroken run.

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
from typing import Annotated, Any

import psutil
import typer

from accel_asr.run_dir.layout import RunDir
from scripts import tones

CONFIGS = Path(__file__).parent.parent / "accelerate_configs"
TIMINGS = ("audio_seconds_per_second", "data_wait", "seconds")
MOMENTS = ("starting", "training", "training", "saving", "saving")

_PATIENCE_SECONDS = 600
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


def comparable_metrics(run: Path) -> list[dict[str, Any]]:
    """All that a resumed run must repeat: every line but `start`, and every field but timings."""
    lines = [json.loads(line) for line in RunDir(run).metrics_file.read_text().splitlines()]
    return [{key: line[key] for key in line if key not in TIMINGS} for line in lines if line["event"] != "start"]


def differences(run: Path, unbroken: Path) -> list[str]:
    """Compares the log, and every byte of every tensor in the checkpoints and the average."""
    files, wanted = ({path.relative_to(one) for path in one.rglob("*.safetensors")} for one in (run, unbroken))
    found = [f"{path} is in one run only" for path in sorted(files ^ wanted)]
    found += [
        f"{path} differs"
        for path in sorted(files & wanted)
        if (run / path).read_bytes() != (unbroken / path).read_bytes()
    ]
    found += [f"{path} was left behind" for path in run.rglob(".tmp-*")]
    return found + ["metrics.jsonl differs"] * (comparable_metrics(run) != comparable_metrics(unbroken))


def _start(folder: Path, run: Path, ranks: int) -> "subprocess.Popen[bytes]":
    words = [sys.executable]
    if ranks > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        words += ["-m", "accelerate.commands.launch", "--config_file", str(CONFIGS / "ddp.yaml")]
        words += ["--num_processes", str(ranks), "--main_process_port", str(port)]
    words += ["-m", "accel_asr", "train", str(folder / "job.toml"), "--set", f"output_dir={run}"]
    with (folder / "output.txt").open("ab") as output:
        return subprocess.Popen(words, stdout=output, stderr=output, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})


def _finish(process: "subprocess.Popen[bytes]", folder: Path) -> None:
    if process.wait(_PATIENCE_SECONDS):
        raise SystemExit(f"The job failed:\n{(folder / 'output.txt').read_text()[-4000:]}")


def _wait(process: "subprocess.Popen[bytes]", condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while process.poll() is None and not condition():
        if time.monotonic() > deadline:
            _kill(_family(process))
            raise SystemExit("The job hangs.")
        time.sleep(0.002)


def _family(process: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            return [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
    return []


def _kill(family: list[psutil.Process]) -> None:
    # Frozen first, so that none sees another die and gets to save.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)


def _count(run: Path, event: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return RunDir(run).metrics_file.read_text().count(f'"event": "{event}"')
    return 0


def _is_saving(run: Path) -> bool:
    return any(RunDir(run).checkpoints.glob(".tmp-*"))


def crash_test(folder: Path, ranks: int, kills: int, seed: int) -> Counter[str]:
    """Returns how many kills met the job at each kind of moment. Exits if the runs differ."""
    for name, count in (("train", 40), ("valid", 6)):
        tones.write_corpus(folder / f"{name}.jsonl", tones.texts(count, count))
    # Long enough to outlast the kills even on a fast machine.
    (folder / "job.toml").write_text(_JOB.format(epochs=3 * kills + 4))
    unbroken, run, chance, hits = folder / "unbroken", folder / "killed", random.Random(seed), Counter[str]()
    process, began = _start(folder, unbroken, ranks), time.monotonic()
    _wait(process, lambda: _count(unbroken, "start"))
    start_seconds = time.monotonic() - began
    _finish(process, folder)
    epoch_seconds = (time.monotonic() - began - start_seconds) / _count(unbroken, "epoch")

    moments = [MOMENTS[-1 - number % len(MOMENTS)] for number in range(kills)]
    for moment in chance.sample(moments, kills):
        starts, process = _count(run, "start"), _start(folder, run, ranks)
        if moment == "starting":
            time.sleep(chance.uniform(0.5, 1) * start_seconds)
        else:
            _wait(process, lambda starts=starts: _count(run, "start") > starts)  # type: ignore[misc]
            time.sleep(chance.uniform(0, 2.5) * epoch_seconds)
        family = _family(process)
        if moment == "saving":
            _wait(process, lambda: _is_saving(run))
            time.sleep(chance.uniform(0, 0.01))
        if process.poll() is not None:
            _finish(process, folder)
            raise SystemExit(f"The job ended after only {hits.total()} kills.")
        _kill(family)
        process.wait()
        hits["starting" if _count(run, "start") == starts else "saving" if _is_saving(run) else "training"] += 1

    _finish(_start(folder, run, ranks), folder)
    sizes = {json.loads(line).get("world_size", ranks) for line in RunDir(run).metrics_file.read_text().splitlines()}
    if found := differences(run, unbroken) + [f"it ran on {size} ranks" for size in sizes - {ranks}]:
        raise SystemExit("\n".join([f"The killed run in {run} is not the unbroken one:", *found]))
    return hits


def main(
    kills: int = 50,
    ranks: Annotated[list[int] | None, typer.Option(help="Default: 1, then 2.")] = None,
    seed: int = 0,
    keep: Annotated[Path | None, typer.Option(help="A new folder to keep the runs in.")] = None,
) -> None:
    for count in ranks or [1, 2]:
        with tempfile.TemporaryDirectory() as temporary:
            hits = crash_test((keep or Path(temporary)).absolute() / f"ranks-{count}", count, kills, seed)
        print(f"{count} rank(s): identical after {hits.total()} kills ({dict(hits)})", flush=True)


if __name__ == "__main__":
    typer.run(main)
