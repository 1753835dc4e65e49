"""Sums over steps. They stay on the device until they are logged or saved."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_asr.data.batches import Batch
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


class Totals:
    """One rank's share. Whatever belongs to the whole step is added by the main rank alone."""

    def __init__(self, metrics: Sequence[str], device: torch.device, is_main: bool, world_size: int) -> None:
        self.metrics, self._device, self._is_main, self._world_size = metrics, device, is_main, world_size
        self._names = [*_ABOUT_STEPS, *(name + end for name in ("loss", *metrics) for end in ("", "/count"))]
        # Sums of fp32 numbers are all but exact in float64, so it does not matter when they are drained.
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self._sums: dict[str, Any] = defaultdict(float)

    def add(self, sums: Mapping[str, Any]) -> None:
        for name, value in sums.items():
            self._sums[name] = self._sums[name] + (value.to(self._dtype) if isinstance(value, Tensor) else value)

    def add_step(self, window: Sequence[Batch], norm: float, seconds: float, wait: float) -> None:
        """A step whose `norm` is not finite was skipped."""
        for batch in window:
            self.add(
                {"utterances": len(batch.rows), "audio_seconds": batch.seconds, "padded_seconds": batch.padded_seconds}
            )
        self.add({"seconds": seconds / self._world_size, "wait": wait / self._world_size})
        if self._is_main:
            self.add({"steps": 1, "grad_norm": norm} if math.isfinite(norm) else {"skipped": 1})

    def drain(self, gather: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """The totals of all ranks since the last call."""
        own = torch.stack(
            [torch.as_tensor(self._sums[name], dtype=self._dtype, device=self._device) for name in self._names]
        )
        self._sums.clear()
        return dict(zip(self._names, gather(own[None]).sum(0).tolist(), strict=True))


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
