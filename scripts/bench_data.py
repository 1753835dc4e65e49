"""Measures what a huge manifest costs: the time to index it, to start a run and to resume one, and the memory.

python -m scripts.bench_data [ROWS]...
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import soundfile
import torch
import typer

from accel_asr.checkpoint.state import STATE_FILE, read_state
from accel_asr.data.audio import audio_io
from accel_asr.data.index import cache
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.sampling.batches import Batches
from accel_asr.data.sampling.loader import build_loader, iterating
from accel_asr.data.sampling.plan import BatchBudget, BatchPlan
from accel_asr.engine import host
from accel_asr.run_dir.layout import RunDir
from scripts import measuring

_MEGABYTE = 1e6

# The targets.
_MAX_START_SECONDS = 30  # for any command but the first start on a manifest
_MAX_EXTRA_BYTES = 1000 * _MEGABYTE  # beyond what a start on a small manifest takes
_MAX_SLOWDOWN = 1.5  # of the time to index one row, from the first size of manifest to the last
_MAX_GROWTH_BYTES = 20 * _MEGABYTE  # from the second epoch to the end of the third

_SMALL_ROWS = 2000
_VALID_ROWS = 100
_TRAINING_RECORDINGS = 50
_RECORDING_SECONDS = 30
_RECORDING_SAMPLE_RATE = 8000
_TEXT = "the quick brown fox jumps over a lazy dog " * 6

_POLL_SECONDS = 0.02
_LOADER_WORKERS = 2
_BATCH_ROWS = 500
_LAST_SAMPLE_BATCHES_BEFORE_END = 20  # the loader's workers are still alive then

_JOB = """
output_dir = "run"
data = { train = "train.jsonl", valid = "valid.jsonl", cache_dir = "cache", batch_seconds = 200 }
model = { width = 16, heads = 2, feed_forward = 16, layers = 1, subsampling_channels = 2, mel_bins = 16 }
train = { steps = 1 }
log = { trackers = [] }
"""


def _format_row(row: int, recording: int) -> str:
    """Returns a manifest line for a segment of 2 to 18 s, with 10 characters a second.

    The fields follow from the row's number, without `json` and random numbers, which are slow for millions of rows.
    """
    tenths_of_seconds = 20 + row * 7919 % 161  # multiplying by a prime scatters the lengths
    target = _TEXT[row % 40 :][:tenths_of_seconds]
    return (
        f'{{"key": "utterance-{row:09}", "source": "{recording}.wav", "offset": {row % 1000 / 100}, '
        f'"duration": {tenths_of_seconds / 10}, "speaker": "s{row // 500}", "target": "{target}"}}\n'
    )


def write_corpus(folder: Path, rows: int) -> Path:
    """Writes a job, a few recordings of noise, and manifests of segments in them. Returns the training manifest.

    The validation set has a recording of its own, but the texts and the lengths of training rows. That is the slow case
    for the check that the two sets do not overlap, since it has to rule out every row that could be a copy.
    """
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(_TRAINING_RECORDINGS + 1):
        noise = random.normal(0, 0.1, _RECORDING_SECONDS * _RECORDING_SAMPLE_RATE)
        soundfile.write(folder / f"{number}.wav", noise, _RECORDING_SAMPLE_RATE)
    with (folder / "train.jsonl").open("w") as manifest:
        manifest.writelines(_format_row(row, recording=row % _TRAINING_RECORDINGS) for row in range(rows))
    with (folder / "valid.jsonl").open("w") as manifest:
        manifest.writelines(_format_row(row, recording=_TRAINING_RECORDINGS) for row in range(_VALID_ROWS))
    (folder / "job.toml").write_text(_JOB)
    return folder / "train.jsonl"


class Cost(NamedTuple):
    """What one command took."""

    seconds: float
    peak_bytes: int  # resident in its main process, mapped files included


def _read_peak_bytes(pid: int) -> int:
    """Returns the most memory that a process has held so far, or 0 if it has just exited. This needs Linux."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("VmHWM"):
            _label, kibibytes, _unit = line.split()
            return int(kibibytes) * 1024
    return 0


def measure_command(folder: Path, *arguments: str) -> Cost:
    """Runs an accel-asr command in `folder`, and exits with its code if it fails."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "accel_asr", *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, _read_peak_bytes(process.pid))
        time.sleep(_POLL_SECONDS)
    if process.returncode:
        raise SystemExit(process.returncode)
    return Cost(time.monotonic() - started, peak_bytes)


def measure_start(folder: Path, run: str, *settings: str) -> Cost:
    """Starts a new run, which takes one step."""
    return measure_command(folder, "train", "job.toml", *measuring.set_options([f"output_dir={run}", *settings]))


def measure_late_resume(folder: Path, run: str) -> Cost:
    """Resumes a run for one step at 99% of its epoch. The checkpoint is edited, which saves training up to there."""
    (checkpoint,) = RunDir(folder / run).checkpoints.iterdir()
    state = read_state(checkpoint)
    state.position = state.epoch_batches * 99 // 100
    (checkpoint / STATE_FILE).write_bytes(state.to_bytes())
    return measure_command(folder, "resume", "--ckpt", run, "--set", "train.steps=2")


class _FamilyWithoutModel:
    """The least of a model family that the loader needs. It reads each transcript, and builds no tensors."""

    sample_rate = 16_000
    least_seconds = 0.0

    def problem(self, utterance: object, seconds: float) -> None:
        return None

    def collate(self, utterances: Sequence[Any], waves: Sequence[Any]) -> dict[str, Any]:
        return {"characters": sum(len(utterance.target) for utterance in utterances)}

    def draw(self, utterance: Any, wave: Any, stretch: float) -> tuple[Any, Any]:
        return utterance, wave

    def add_rows(self, inputs: dict[str, Any], count: int) -> dict[str, Any]:
        return inputs

    def widen(self, inputs: dict[str, Any], samples: int) -> dict[str, Any]:
        return inputs

    def count(self, inputs: dict[str, Any]) -> int:
        return inputs["characters"]


def memory_by_epoch(corpus: Corpus, epochs: int) -> Iterator[int]:
    """Loads the corpus for some epochs, and yields the private bytes of this process and its loader workers together.

    It yields a tenth of the way into each epoch, and once more near the end of the last. No audio is decoded, since
    what makes the memory of other trainers grow is the manifest's rows.
    """
    plan = BatchPlan(corpus.seconds, BatchBudget(max_rows=_BATCH_ROWS))
    sampled_positions = {(epoch, len(plan) // 10) for epoch in range(1, epochs + 1)}
    sampled_positions.add((epochs, len(plan) - _LAST_SAMPLE_BATCHES_BEFORE_END))
    micro_batches = itertools.chain.from_iterable(plan.epoch(epoch) for epoch in range(1, epochs + 1))
    dataset = Batches(corpus, _FamilyWithoutModel())
    loader = build_loader(dataset, lambda: micro_batches, _LOADER_WORKERS, torch.device("cpu"))
    this_process = psutil.Process()
    unrelated_children = set(this_process.children())
    without_audio = mock.patch.object(audio_io, "load", lambda *_: np.zeros(1, np.float32))
    # The training loop freezes the collector too. A full collection would copy the pages that the workers share.
    with without_audio, host.gc_frozen(), iterating(loader) as batches:
        for batch in batches:
            if (batch.plan.epoch, batch.plan.index) in sampled_positions:
                workers = set(this_process.children()) - unrelated_children
                yield sum(process.memory_full_info().uss for process in (this_process, *workers))


def index_manifest(manifest: Path, rows: int) -> tuple[Index, float]:
    """Indexes the manifest into the job's cache and prints the cost. Returns the index, and the seconds for a row."""
    options = ManifestOptions(joining=Joining(finds_speech=True))
    started = time.monotonic()
    index = cache.open_index(manifest, options, True, cache.cache_folder(manifest.parent / "cache"), lambda _: None)
    seconds = time.monotonic() - started
    megabytes = sum(path.stat().st_size for path in index.folder.iterdir()) / _MEGABYTE
    print(f"{rows:,} rows: indexed in {seconds:.0f} s, {seconds / rows * 1e6:.1f} µs a row, {megabytes:,.0f} MB")
    return index, seconds / rows


def check_commands(folder: Path, baseline_bytes: int) -> bool:
    """Prints what starting and resuming cost on the corpus in `folder`, and returns whether all met their targets."""
    costs = {}
    costs["first start"] = measure_start(folder, "first")
    costs["cached start"] = measure_start(folder, "second")
    costs["late resume"] = measure_late_resume(folder, "second")
    measure_start(folder, "sliced", "data.slices=20")
    costs["late resume, 20 slices"] = measure_late_resume(folder, "sliced")
    meets_targets = True
    for label, cost in costs.items():
        extra_bytes = cost.peak_bytes - baseline_bytes
        print(f"  {label}: {cost.seconds:.1f} s, {extra_bytes / _MEGABYTE:,.0f} MB", flush=True)
        is_too_slow = cost.seconds > _MAX_START_SECONDS and label != "first start"
        if is_too_slow or extra_bytes > _MAX_EXTRA_BYTES:
            meets_targets = False
    return meets_targets


def check_memory_growth(index: Index) -> bool:
    """Prints the loader's memory through three epochs, and returns whether it stayed level after the first."""
    sizes = list(memory_by_epoch(Corpus.of(Rows([index])), epochs=3))
    megabytes = ", ".join(f"{size / _MEGABYTE:,.0f}" for size in sizes)
    print(f"  private memory through 3 epochs: {megabytes} MB")
    return sizes[-1] <= sizes[1] + _MAX_GROWTH_BYTES


def main(sizes: Annotated[list[int] | None, typer.Argument(help="Default: 1 and 10 million.")] = None) -> None:
    """Measures a manifest of each number of rows. The exit code is 1 if a target is missed."""
    os.environ["PYTHONPATH"] = str(measuring.ROOT)
    checks = []  # whether each one passed
    seconds_per_row = []  # to index each manifest
    with tempfile.TemporaryDirectory() as temporary:
        small_folder = Path(temporary) / "small"
        write_corpus(small_folder, _SMALL_ROWS)
        baseline = measure_start(small_folder, "run")
        print(
            f"{_SMALL_ROWS:,} rows: a start takes {baseline.seconds:.1f} s and "
            f"{baseline.peak_bytes / _MEGABYTE:,.0f} MB, which is taken off below"
        )
        for number, rows in enumerate(sizes or [1_000_000, 10_000_000]):
            folder = Path(temporary) / str(rows)
            index, row_seconds = index_manifest(write_corpus(folder, rows), rows)
            seconds_per_row.append(row_seconds)
            checks.append(check_commands(folder, baseline.peak_bytes))
            if number == 0:
                checks.append(check_memory_growth(index))
    checks.append(seconds_per_row[-1] <= _MAX_SLOWDOWN * seconds_per_row[0])
    if not all(checks):
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
