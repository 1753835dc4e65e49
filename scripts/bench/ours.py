"""The benchmark's run of our own trainer: `accel-asr train`, with each step reported to a `Meter`."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tomlkit
import torch
from torch.nn import functional as F
from torch.utils import flop_counter

from accel_asr.cli import app as cli
from accel_asr.data.sampling.batches import Batch
from accel_asr.engine import amd_linear
from accel_asr.engine.base import Engine
from accel_asr.engine.devices import is_amd_with_avx512
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.loop import Loop
from accel_asr.utils.torch_private import onednn_linear
from scripts.bench.meter import ENDLESS_EPOCHS, Meter, Setup, count_parameters
from scripts.measuring import set_options

_RUN = Path("run")
_MAX_SAMPLED_BATCHES = 8  # FLOPs are counted on these, and scaled to all timed steps
_PASSES_PER_STEP = 3  # the backward pass is taken to cost as much as two forward passes

# For measuring the device's peak rate with square matrix products.
_MATRIX_PRODUCTS = 16
_MIN_MATRIX_SIZE = 512
_MAX_MATRIX_SIZE = 8192
_MIN_PRODUCT_SECONDS = 0.04


def build_job(setup: Setup) -> dict[str, Any]:
    """Returns our job for this setup. It never validates or saves."""
    data: dict[str, Any] = {"train": str(setup.manifest), "cache_dir": "cache"}
    augment: dict[str, Any]
    if setup.whisper_window:
        model = {"family": "whisper", "pretrained": setup.model, "language": "zh", "window": setup.whisper_window}
        data["batch_size"] = setup.batch
        augment = {"enabled": False}
    else:
        model = {"size": setup.model, "vocabulary_file": f"{setup.corpus_folder}/characters.txt"}
        data["batch_seconds"] = setup.batch
        augment = {"speeds": [1.0]}
    return {
        "output_dir": str(_RUN),
        "train": {"epochs": ENDLESS_EPOCHS, "valid_every": f"{ENDLESS_EPOCHS} epochs", "precision": setup.precision},
        "checkpoint": {"every": 0},
        "log": {"trackers": []},
        "data": data,
        "model": model,
        "augment": augment,
    }


def _count_flops(engine: Engine, batch: Batch) -> int:
    """Returns the FLOPs of the matrix products and convolutions in a forward and a backward pass over the batch."""

    def count_attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_flop_count(query, key, value)

    # torch's counter knows the attention kernels of a GPU only.
    cpu_attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention_flops}
    with (
        torch.no_grad(),
        mock.patch.object(amd_linear, "onednn_linear", F.linear),  # nor does it know oneDNN's product
        flop_counter.FlopCounterMode(display=False, custom_mapping=cpu_attention) as counter,
    ):
        engine.module(**batch.inputs)
    return _PASSES_PER_STEP * counter.get_total_flops()


def _measure_peak_flops(engine: Engine) -> float:
    """Returns the device's best FLOPs per second on a large matrix product, in the run's precision."""
    size = _MIN_MATRIX_SIZE
    best = 0.0
    multiply = onednn_linear if engine.device.type == "cpu" and is_amd_with_avx512() else torch.matmul
    for _ in range(_MATRIX_PRODUCTS):
        matrix = torch.randn(size, size, device=engine.device, dtype=engine.frozen_dtype)
        float(matrix[0, 0])  # reading a value waits for a GPU
        started = time.perf_counter()
        float(multiply(matrix, matrix)[0, 0])
        seconds = time.perf_counter() - started
        best = max(best, 2 * size**3 / seconds)
        if seconds < _MIN_PRODUCT_SECONDS and size < _MAX_MATRIX_SIZE:  # too quick to be timed well
            size *= 2
    return best


class StepStatistics:
    """Adds up what the timed steps trained on and how long they waited for data, and derives our trainer's figures."""

    def __init__(self) -> None:
        self._sampled_batches: list[Batch] = []
        self._audio_seconds = 0.0
        self._padded_seconds = 0.0
        self._wait_seconds = 0.0

    def add_step(self, micro_batches: list[Batch], wait_seconds: float) -> None:
        self._sampled_batches += micro_batches[: _MAX_SAMPLED_BATCHES - len(self._sampled_batches)]
        self._audio_seconds += sum(batch.seconds for batch in micro_batches)
        self._padded_seconds += sum(batch.padded_seconds for batch in micro_batches)
        self._wait_seconds += wait_seconds

    def compute_figures(self, engine: Engine, timed_seconds: float) -> dict[str, Any]:
        start_event = json.loads(RunDir(_RUN).metrics_file.read_text().splitlines()[0])
        sampled_flops = sum(_count_flops(engine, batch) for batch in self._sampled_batches)
        sampled_seconds = sum(batch.padded_seconds for batch in self._sampled_batches)
        timed_flops = sampled_flops / sampled_seconds * self._padded_seconds
        return {
            "parameters": count_parameters(engine.module),
            "compile": start_event["compile"],
            "compile_seconds": start_event.get("compile_seconds", 0.0),
            "padding": 1 - self._audio_seconds / self._padded_seconds,
            "data_wait": self._wait_seconds / timed_seconds,
            "flops_share": timed_flops / timed_seconds / _measure_peak_flops(engine),
        }


def main() -> None:
    setup = Setup.from_command_line()
    meter = Meter(setup)
    statistics = StepStatistics()
    train_step = Loop.train_step

    def metered_train_step(loop: Loop, batches: Iterator[Batch], lr: float) -> list[Batch]:
        started = time.perf_counter()
        loaded = [next(batches) for _ in range(loop.engine.accumulate)]
        wait_seconds = time.perf_counter() - started
        micro_batches = train_step(loop, iter(loaded), lr)
        if meter.is_timing:
            statistics.add_step(micro_batches, wait_seconds)
        clips = sum(len(batch.rows) for batch in micro_batches)
        if meter.record_step(clips, sum(batch.seconds for batch in micro_batches)):
            meter.report_and_exit(statistics.compute_figures(loop.engine, meter.timed_seconds))
        return micro_batches

    Path("job.toml").write_text(tomlkit.dumps(build_job(setup)))
    with mock.patch.object(Loop, "train_step", metered_train_step):
        raise SystemExit(cli.run(["train", "job.toml", *set_options(setup.settings)]))


if __name__ == "__main__":
    main()
