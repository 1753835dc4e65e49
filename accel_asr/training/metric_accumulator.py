"""Sums over steps, for the log."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from accel_asr.data.sampling.batches import Batch
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import RunError
from accel_asr.models.family import Output

_ABOUT_STEPS = ("utterances", "audio_seconds", "padded_seconds", "seconds", "wait", "steps", "skipped", "grad_norm")


def sums_of(output: Output, count: int, metrics: Sequence[str]) -> dict[str, Any]:
    """The loss and each metric as two entries: the sum under its name, and the count under `NAME/count`."""
    if undeclared := output.metrics.keys() - set(metrics):
        raise RunError(
            f'The model returned the metric "{min(undeclared)}", which its family\'s `metrics` does not list.'
        )
    sums = {}
    for name, pair in {"loss": (output.loss, count), **output.metrics}.items():
        sums[name], sums[f"{name}/count"] = (part.detach() if isinstance(part, Tensor) else part for part in pair)
    return sums


def means(sums: Mapping[str, float], metrics: Sequence[str]) -> dict[str, float | None]:
    """`acc` is always there, as None for a model that has none."""
    names = dict.fromkeys(["loss", "acc", *metrics])
    return {name: sums[name] / sums[f"{name}/count"] if sums.get(f"{name}/count") else None for name in names}


class MetricAccumulator:
    """One rank's share. Whatever belongs to the whole step is added by the main rank alone."""

    def __init__(self, metrics: Sequence[str], ranks: Ranks) -> None:
        self.metrics, self._ranks = metrics, ranks
        self._names = [*_ABOUT_STEPS, *(name + end for name in ("loss", *metrics) for end in ("", "/count"))]
        # Sums of fp32 numbers are all but exact in Python's floats, so it does not matter when they are drained.
        self._sums: dict[str, float] = defaultdict(float)

    def add(self, sums: Mapping[str, float]) -> None:
        for name, value in sums.items():
            self._sums[name] += value

    def add_audio(self, micro_batches: Sequence[Batch]) -> None:
        for batch in micro_batches:
            self.add(
                {"utterances": len(batch.rows), "audio_seconds": batch.seconds, "padded_seconds": batch.padded_seconds}
            )

    def add_time(self, seconds: float, data_wait: float = 0.0) -> None:
        self.add({"seconds": seconds / self._ranks.world_size, "wait": data_wait / self._ranks.world_size})

    def add_outcome(self, norm: float) -> None:
        """A step whose gradient norm is not finite was skipped."""
        if self._ranks.is_main:
            self.add({"steps": 1, "grad_norm": norm} if math.isfinite(norm) else {"skipped": 1})

    def drain(self) -> dict[str, float]:
        """The totals of all ranks since the last call."""
        shares = self._ranks.all_gather({name: self._sums[name] for name in self._names})
        self._sums.clear()
        return {name: sum(share[name] for share in shares) for name in self._names}


def train_fields(sums: Mapping[str, float], metrics: Sequence[str]) -> dict[str, Any]:
    return {
        **means(sums, metrics),
        "grad_norm": sums["grad_norm"] / sums["steps"] if sums["steps"] else None,
        "skipped_steps": round(sums["skipped"]),
        "audio_seconds_per_second": sums["audio_seconds"] / sums["seconds"],
        "padding": 1 - sums["audio_seconds"] / sums["padded_seconds"] if sums["padded_seconds"] else 0.0,
        "data_wait": sums["wait"] / sums["seconds"],
    }


def epoch_fields(sums: Mapping[str, float]) -> dict[str, Any]:
    return {"utterances": round(sums["utterances"]), "audio_seconds": sums["audio_seconds"], "seconds": sums["seconds"]}
