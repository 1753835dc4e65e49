"""How long a save holds up training, beside `torch.save` of the same state.

    python -m scripts.bench_save [--folder ON_THE_DISK_TO_MEASURE]

It trains the 46M Conformer on generated audio, in blocks of steps with and without a save.
"""

import contextlib
import io
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import typer

from accel_asr.cli import app as cli
from accel_asr.training.loop import Loop
from scripts import tones

_TOKENS = 4233  # as in AISHELL-1, for which the size is named
_BLOCK = 12  # steps; enough for a background write to end
_JOB = """\
output_dir = "run"
[data]
train = "train.jsonl"
batch_size = 2
[model]
size = "base"
vocabulary_file = "tokens.txt"
[augment]
speeds = [1.0]
[train]
steps = {steps}
valid_every = {steps}
[checkpoint]
keep_last = 1
[log]
trackers = []
"""


def measure(folder: Path, rounds: int) -> dict[str, list[float]]:
    tones.write_corpus(folder / "train.jsonl", ["abcde" * 8] * 8)
    tokens = [*"abcde", *(chr(0x4E00 + number) for number in range(_TOKENS - 9))]
    (folder / "tokens.txt").write_text("\n".join(tokens), encoding="utf-8")
    (folder / "job.toml").write_text(_JOB.format(steps=_BLOCK * (3 * rounds + 1) + 1))
    seconds: dict[str, list[float]] = defaultdict(list)
    report, marks = Loop.report, list[tuple[str, float]]()

    def pickle(loop: Loop) -> None:
        state = {"model": loop.engine.module.state_dict(), "optimizer": loop.engine.optimizer.state_dict()}
        torch.save(state, folder / f"{loop.state.step}.pt")

    def timed(loop: Loop, *arguments: Any) -> None:
        report(loop, *arguments)
        if loop.state.step % _BLOCK:
            return
        if loop.engine.device.type == "cuda":
            torch.cuda.synchronize()
        if marks:
            seconds[f"block with {marks[-1][0]}"].append(time.perf_counter() - marks[-1][1])
        for old in folder.glob("*.pt"):
            old.unlink()
        name, save = [("accel-asr", Loop.save), ("no save", None), ("torch.save", pickle)][len(marks) % 3]
        marks.append((name, time.perf_counter()))
        if save is not None and len(marks) <= 3 * rounds:
            save(loop)
            seconds[name].append(time.perf_counter() - marks[-1][1])

    with mock.patch.object(Loop, "report", timed), contextlib.redirect_stdout(io.StringIO()) as printed:
        if cli.run(["train", str(folder / "job.toml")]):
            raise SystemExit(printed.getvalue())
    print(*(line for line in printed.getvalue().splitlines() if line.startswith(("Model", "Engine", "Disk"))), sep="\n")
    return seconds


def main(rounds: int = 7, folder: Path | None = None) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        seconds = measure(Path(temporary), rounds)
    middle = {name: statistics.median(values) for name, values in seconds.items()}
    for name in ("accel-asr", "torch.save"):
        lost = middle[f"block with {name}"] - middle["block with no save"]
        print(
            f"{name}: stall {middle[name]:.3f} s (median of {rounds}; first {seconds[name][0]:.3f}, "
            f"longest {max(seconds[name]):.3f}); {_BLOCK} steps around it take {lost:.2f} s longer"
        )
    ratio = middle["accel-asr"] / middle["torch.save"]
    print(f"ratio of the stalls: {ratio:.2f}; {_BLOCK} steps with no save take {middle['block with no save']:.1f} s")
    if ratio > 1 / 3:
        raise SystemExit("The stall is over a third of torch.save's.")


if __name__ == "__main__":
    typer.run(main)
