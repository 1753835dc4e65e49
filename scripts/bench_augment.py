"""Checks how long the base Conformer waits for data on a CPU, when every utterance gets every effect.

python -m scripts.bench_augment
"""

import statistics
import tempfile
from pathlib import Path

import tomlkit
import typer

from scripts import measuring
from scripts.measuring import SHARED_DATA

_MAX_WAIT = 0.03
_JOB = {
    "data": {"train": str(SHARED_DATA / "an4/train.jsonl"), "batch_seconds": 45},
    "model": {"size": "base"},
    "augment": {"noise": str(SHARED_DATA / "noise/train"), "noise_share": 1.0, "reverb": 1.0, "telephone": 1.0},
    "train": {"steps": 30, "log_every": 5},
    "log": {"trackers": []},
}


def main() -> None:
    """Prints the share of the time that training waited. The exit code is 1 if that misses the target."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.toml")
        job.write_text(tomlkit.dumps(_JOB))
        run = measuring.train(job, Path(folder, "run"))
        waits = [line["data_wait"] for line in run.events("train")]
        precision = run.events("start")[0]["precision"]
    wait = statistics.fmean(waits)
    print(f"In {precision}, it waited {wait:.1%} of the time: {min(waits):.1%} to {max(waits):.1%} over five steps.")
    if wait >= _MAX_WAIT:
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
