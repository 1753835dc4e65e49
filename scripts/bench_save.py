"""Measures how long saving a checkpoint holds up training, and compares that with `torch.save` of the same state.

    python -m scripts.bench_save [--folder ON_THE_DISK_TO_MEASURE]

It trains the 46M Conformer on generated audio, in blocks of steps. Each round has three blocks: one begins with our
save, one with no save, and one with `torch.save`. The *stall* is how long the call to save takes. Our save goes on
writing in the background, so the whole block is timed too.
"""

import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import typer

from accel_asr.cli import app as cli
from accel_asr.training.loop import Loop
from scripts import tones

_OUR_SAVE = "accel-asr"
_NO_SAVE = "no save"
_TORCH_SAVE = "torch.save"
_ROUND = (_OUR_SAVE, _NO_SAVE, _TORCH_SAVE)  # how each block of a round begins

_BLOCK_STEPS = 12  # enough for a background write to end
_MAX_STALL_RATIO = 1 / 3  # our stall, as a share of torch.save's
_VOCABULARY_SIZE = 4233  # as in AISHELL-1, with which the model has 46M parameters
_SPECIAL_TOKENS = 4  # the vocabulary adds these to the tokens in its file
_LETTERS = "abcde"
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


class BlockTimer:
    """Begins each block of steps with the next way of saving, and records the seconds by that way's name."""

    def __init__(self, folder: Path, rounds: int) -> None:
        self._folder = folder
        self._timed_blocks = len(_ROUND) * rounds
        self._blocks_begun = 0
        self._method: str | None = None  # of the current block
        self._block_start = 0.0
        self.stall_seconds: dict[str, list[float]] = {method: [] for method in _ROUND}
        self.block_seconds: dict[str, list[float]] = {method: [] for method in _ROUND}

    @property
    def total_steps(self) -> int:
        """The length of the run: a block to warm up, the timed blocks, and one more step before the final save."""
        return _BLOCK_STEPS * (1 + self._timed_blocks) + 1

    def after_step(self, loop: Loop) -> None:
        if loop.state.step % _BLOCK_STEPS != 0:
            return
        if loop.engine.device.type == "cuda":
            torch.cuda.synchronize()
        if self._method is not None:
            self.block_seconds[self._method].append(time.perf_counter() - self._block_start)
        for old_file in self._folder.glob("*.pt"):
            old_file.unlink()
        if self._blocks_begun < self._timed_blocks:
            self._begin_block(loop)

    def _begin_block(self, loop: Loop) -> None:
        self._method = _ROUND[self._blocks_begun % len(_ROUND)]
        self._blocks_begun += 1
        self._block_start = time.perf_counter()
        if self._method == _OUR_SAVE:
            loop.save()
        elif self._method == _TORCH_SAVE:
            state = {"model": loop.engine.module.state_dict(), "optimizer": loop.engine.optimizer.state_dict()}
            torch.save(state, self._folder / f"{loop.state.step}.pt")
        self.stall_seconds[self._method].append(time.perf_counter() - self._block_start)


def write_job(folder: Path, steps: int) -> Path:
    """Writes a job with its corpus and its vocabulary, and returns the job's path."""
    tones.write_corpus(folder / "train.jsonl", [_LETTERS * 8] * 8)
    unused_count = _VOCABULARY_SIZE - _SPECIAL_TOKENS - len(_LETTERS)
    unused_tokens = [chr(ord("一") + number) for number in range(unused_count)]
    (folder / "tokens.txt").write_text("\n".join([*_LETTERS, *unused_tokens]), encoding="utf-8")
    job = folder / "job.toml"
    job.write_text(_JOB.format(steps=steps))
    return job


def measure(folder: Path, rounds: int) -> BlockTimer:
    """Trains in `folder`, prints the lines of the run's summary that describe the setup, and returns the timings."""
    timer = BlockTimer(folder, rounds)
    job = write_job(folder, timer.total_steps)
    report = Loop.report  # the loop calls this after every step

    def report_and_time(loop: Loop, *arguments: Any) -> None:
        report(loop, *arguments)
        timer.after_step(loop)

    with mock.patch.object(Loop, "report", report_and_time), contextlib.redirect_stdout(io.StringIO()) as output:
        if cli.run(["train", str(job)]) != 0:
            raise SystemExit(output.getvalue())
    for line in output.getvalue().splitlines():
        if line.startswith(("Model", "Engine", "Disk")):
            print(line)
    return timer


def main(rounds: int = 7, folder: Path | None = None) -> None:
    """Prints the stalls of both ways to save, and fails if ours is over a third of torch.save's."""
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        timer = measure(Path(temporary), rounds)
    median_stall = {method: statistics.median(seconds) for method, seconds in timer.stall_seconds.items()}
    median_block = {method: statistics.median(seconds) for method, seconds in timer.block_seconds.items()}
    for method in (_OUR_SAVE, _TORCH_SAVE):
        stalls = timer.stall_seconds[method]
        lost_seconds = median_block[method] - median_block[_NO_SAVE]
        print(
            f"{method}: stall {median_stall[method]:.3f} s (median of {rounds}; first {stalls[0]:.3f}, "
            f"longest {max(stalls):.3f}); {_BLOCK_STEPS} steps around it take {lost_seconds:.2f} s longer"
        )
    ratio = median_stall[_OUR_SAVE] / median_stall[_TORCH_SAVE]
    print(f"ratio of the stalls: {ratio:.2f}; {_BLOCK_STEPS} steps with no save take {median_block[_NO_SAVE]:.1f} s")
    if ratio > _MAX_STALL_RATIO:
        raise SystemExit("The stall is over a third of torch.save's.")


if __name__ == "__main__":
    typer.run(main)
