"""`accel-asr train`, with a clock on its steps."""

import itertools
import json
import time
from pathlib import Path
from typing import Any
from unittest import mock

import tomlkit
import torch
from torch.utils import flop_counter

from accel_asr.cli import app as cli
from accel_asr.data.sampling.batches import Batch
from accel_asr.engine.plain import Engine
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.loop import Loop
from scripts.bench.meter import Meter, Setup

_COUNTED_BATCHES = 8
_LEAST_PRODUCT_SECONDS, _LARGEST_MATRIX = 0.04, 8192


def job(setup: Setup) -> dict[str, Any]:
    data = {"train": f"{setup.folder}/train.jsonl", "cache_dir": "cache"}
    train = {"epochs": 3, "valid_every": "3 epochs", "precision": setup.precision}
    common = {"output_dir": "run", "train": train, "log": {"trackers": []}}
    if setup.window:
        model = {"family": "whisper", "pretrained": setup.model, "language": "zh", "window": setup.window}
        return common | {"data": data | {"batch_size": setup.batch}, "model": model, "augment": {"enabled": False}}
    model = {"size": setup.model, "vocabulary_file": f"{setup.folder}/characters.txt"}
    return common | {"data": data | {"batch_seconds": setup.batch}, "model": model, "augment": {"speeds": [1.0]}}


def _flops(engine: Engine, batch: Batch) -> int:
    """Of matrix products and convolutions. The backward pass is taken as twice the forward."""

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_flop_count(query, key, value)

    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with torch.no_grad(), flop_counter.FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        engine.module(**batch.inputs)
    return 3 * counter.get_total_flops()


def _peak_flops(engine: Engine) -> float:
    """The best rate of a large matrix product at the run's precision. The matrix grows until it takes a while."""
    size, best = 512, 0.0
    for _ in range(16):
        matrix = torch.randn(size, size, device=engine.device, dtype=engine.frozen_type)
        float(matrix[0, 0])  # waits for a GPU
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds = time.perf_counter() - started
        best = max(best, 2 * size**3 / seconds)
        if seconds < _LEAST_PRODUCT_SECONDS and size < _LARGEST_MATRIX:
            size *= 2
    return best


def main() -> None:
    meter, train_step = Meter(setup := Setup.given()), Loop.train_step
    sample, sums = list[Batch](), dict.fromkeys(["audio", "padded", "wait"], 0.0)

    def metered(loop: Loop, batches: Any, rate: float) -> list[Batch]:
        started = time.perf_counter()
        ready = [next(batches) for _ in range(loop.engine.accumulate)]
        wait = time.perf_counter() - started
        window = train_step(loop, itertools.chain(ready), rate)
        if loop.state.epoch == 2:
            sample.extend(window[: _COUNTED_BATCHES - len(sample)])
            sums["audio"] += sum(batch.seconds for batch in window)
            sums["padded"] += sum(batch.padded_seconds for batch in window)
            sums["wait"] += wait
        if meter.step(sum(len(batch.rows) for batch in window)):
            engine, start = loop.engine, json.loads(RunDir(Path("run")).metrics_file.read_text().splitlines()[0])
            per_second = sum(_flops(engine, one) for one in sample) / sum(one.padded_seconds for one in sample)
            meter.figures |= {
                "parameters": sum(one.numel() for one in engine.module.parameters()),
                "compile": start["compile"],
                "compile_seconds": start.get("compile_seconds", 0.0),
                "padding": 1 - sums["audio"] / sums["padded"],
                "data_wait": sums["wait"] / meter.seconds,
                "flops_share": per_second * sums["padded"] / meter.seconds / _peak_flops(engine),
            }
            meter.leave()
        return window

    Path("job.toml").write_text(tomlkit.dumps(job(setup)))
    with mock.patch.object(Loop, "train_step", metered):
        raise SystemExit(cli.run(["train", "job.toml", *(word for one in setup.settings for word in ("--set", one))]))


if __name__ == "__main__":
    main()
