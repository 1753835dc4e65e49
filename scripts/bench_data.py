"""What a huge manifest costs: the time to index it, to start and to resume, and the memory.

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
from typing import Annotated, Any
from unittest import mock

import numpy as np
import psutil
import soundfile
import torch
import typer

from accel_asr.checkpoint.state import STATE_FILE, read_state
from accel_asr.data.audio import audio_io
from accel_asr.data.index import cache
from accel_asr.data.index.corpus import Corpus, Rows
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.sampling.batches import Batches
from accel_asr.data.sampling.loader import build_loader, iterating
from accel_asr.data.sampling.plan import BatchPlan
from accel_asr.job import DataSection
from accel_asr.run_dir.layout import RunDir

MOST_SECONDS, MOST_BYTES, MOST_SLOWDOWN, MOST_GROWTH = 30, 1e9, 1.5, 20e6
RECORDINGS, VALID_ROWS = 50, 100
JOB = """
output_dir = "run"
data = { train = "train.jsonl", valid = "valid.jsonl", cache_dir = "cache", batch_seconds = 200 }
model = { width = 16, heads = 2, feed_forward = 16, layers = 1, subsampling_channels = 2, mel_bins = 16 }
train = { steps = 1 }
log = { trackers = [] }
"""


def write_corpus(folder: Path, rows: int) -> Path:
    """Segments of 2 to 18 s, with 10 characters a second, from a few recordings of noise.

    The validation set has a recording of its own, but the texts and the lengths of training rows. So every row
    that could be a copy of it has to be ruled out.
    """
    folder.mkdir(parents=True, exist_ok=True)
    random, text = np.random.default_rng(0), "the quick brown fox jumps over a lazy dog " * 6
    for number in range(RECORDINGS + 1):
        soundfile.write(folder / f"{number}.wav", random.normal(0, 0.1, 30 * 8000), 8000)
    for name, count in (("train", rows), ("valid", VALID_ROWS)):
        with (folder / f"{name}.jsonl").open("w") as file:
            for row in range(count):
                tenths = 20 + row * 7919 % 161
                target = text[row % 40 :][:tenths]
                recording = row % RECORDINGS if name == "train" else RECORDINGS
                file.write(
                    f'{{"key": "utterance-{row:09}", "source": "{recording}.wav", "offset": {row % 1000 / 100}, '
                    f'"duration": {tenths / 10}, "speaker": "s{row // 500}", "target": "{target}"}}\n'
                )
    (folder / "job.toml").write_text(JOB)
    return folder / "train.jsonl"


def timed(folder: Path, *arguments: str) -> tuple[float, float]:
    """A command's seconds, and the peak of its resident bytes, mapped files included."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    peak, watched = 0, psutil.Process(process.pid)
    while process.poll() is None:
        status = Path(f"/proc/{watched.pid}/status").read_text()
        peak = max([peak, *(int(line.split()[1]) * 1024 for line in status.splitlines() if line.startswith("VmHWM"))])
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.monotonic() - started, peak


def train(folder: Path, run: str, *settings: str) -> tuple[float, float]:
    overrides = [word for setting in (f"output_dir={run}", *settings) for word in ("--set", setting)]
    return timed(folder, "-m", "accel_asr", "train", "job.toml", *overrides)


def resume_late(folder: Path, run: str) -> tuple[float, float]:
    """The checkpoint's position is moved to 99% of the epoch, in place of training there."""
    (checkpoint,) = RunDir(folder / run).checkpoints.iterdir()
    state = read_state(checkpoint)
    state.position = state.epoch_batches * 99 // 100
    (checkpoint / STATE_FILE).write_bytes(state.to_bytes())
    return timed(folder, "-m", "accel_asr", "resume", "--ckpt", run, "--set", "train.steps=2")


class _NoModel:
    sample_rate, least_seconds = 16_000, 0.0

    def problem(self, utterance: object, seconds: float) -> None:
        return None

    def collate(self, utterances: Sequence[Any], waves: Sequence[Any]) -> dict[str, Any]:
        return {"characters": sum(len(one.target) for one in utterances)}

    def draw(self, utterance: Any, wave: Any, stretch: float) -> tuple[Any, Any]:
        return utterance, wave

    def add_rows(self, inputs: dict[str, Any], count: int) -> dict[str, Any]:
        return inputs

    def widen(self, inputs: dict[str, Any], samples: int) -> dict[str, Any]:
        return inputs

    def count(self, inputs: dict[str, Any]) -> int:
        return inputs["characters"]


def memory_by_epoch(corpus: Corpus, epochs: int) -> Iterator[int]:
    """The private bytes of this process and two loader workers: early in each epoch, and then late in the last.

    No audio is decoded, as it is the rows that pile up in other trainers."""
    plan, me = BatchPlan(corpus.seconds, DataSection(train=[Path()], batch_size=500)), psutil.Process()
    batches = itertools.chain.from_iterable(map(plan.epoch, range(1, epochs + 1)))
    loader = build_loader(Batches(corpus, _NoModel()), lambda: batches, 2, torch.device("cpu"))
    others = set(me.children())
    with mock.patch.object(audio_io, "load", lambda *_: np.zeros(1, np.float32)), iterating(loader) as stream:
        for batch in stream:
            if batch.plan.index == len(plan) // 10 or (batch.plan.epoch, batch.plan.index) == (epochs, len(plan) - 20):
                yield sum(one.memory_full_info().uss for one in {me, *me.children()} - others)


def main(sizes: Annotated[list[int] | None, typer.Argument(help="Default: 1 and 10 million.")] = None) -> None:
    missed, paces = False, []
    with tempfile.TemporaryDirectory() as name:
        os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
        write_corpus(small := Path(name) / "small", 2000)
        start, usual = train(small, "run")
        print(f"2,000 rows: a start takes {start:.1f} s and {usual / 1e6:,.0f} MB, which is taken off below")
        for rows in sizes or [1_000_000, 10_000_000]:
            manifest = write_corpus(folder := Path(name) / str(rows), rows)
            started = time.monotonic()
            index = cache.open_index(
                manifest,
                ManifestOptions(joining=Joining(finds_speech=True)),
                True,
                cache.cache_folder(folder / "cache"),
                lambda _: None,
            )
            paces.append((seconds := time.monotonic() - started) / rows)
            size = sum(path.stat().st_size for path in index.folder.iterdir())
            print(f"{rows:,} rows: indexed in {seconds:.0f} s, {paces[-1] * 1e6:.1f} µs a row, {size / 1e6:,.0f} MB")
            results = {"first start": train(folder, "first"), "cached start": train(folder, "second")}
            results["late resume"] = resume_late(folder, "second")
            train(folder, "sliced", "data.slices=20")
            results["late resume, 20 slices"] = resume_late(folder, "sliced")
            for what, (seconds, peak) in results.items():
                print(f"  {what}: {seconds:.1f} s, {(peak - usual) / 1e6:,.0f} MB", flush=True)
                missed |= peak - usual > MOST_BYTES or (seconds > MOST_SECONDS and what != "first start")
            if len(paces) == 1:
                memory = list(memory_by_epoch(Corpus.of(Rows([index])), 3))
                print(f"  private memory through 3 epochs: {', '.join(f'{one / 1e6:,.0f}' for one in memory)} MB")
                missed |= memory[-1] > memory[1] + MOST_GROWTH
    raise SystemExit(missed or paces[-1] > MOST_SLOWDOWN * paces[0])


if __name__ == "__main__":
    typer.run(main)
