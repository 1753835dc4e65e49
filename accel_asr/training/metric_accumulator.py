"""Sums the losses, audio and time of training steps, and turns the sums into lines of `metrics.jsonl`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from accel_asr.data.sampling.batches import Batch
from accel_asr.engine.ranks import Ranks
from accel_asr.inference.loss_sums import count_key, means_from_sums

# What is summed beside the loss and the model's metrics. Checkpoints store the sums under these names.
_STEP_STATISTICS = (
    "utterances",
    "audio_seconds",
    "padded_seconds",  # the seconds of audio, including its padding
    "seconds",  # the wall-clock time that was spent in steps
    "wait",  # the part of those seconds that was spent waiting for the data loader
    "steps",  # the number of steps that updated the weights
    "skipped",  # the number of steps that were skipped, because their gradient was not finite
    "grad_norm",  # summed over the steps that updated the weights
)


class MetricAccumulator:
    """Holds this rank's sums until `drain` adds up those of all ranks."""

    def __init__(self, metrics: Sequence[str], ranks: Ranks) -> None:
        """`metrics` are the names of the model's own metrics, such as `acc`."""
        self.metrics = metrics
        self._ranks = ranks
        self._names = list(_STEP_STATISTICS)
        for name in ("loss", *metrics):
            self._names += [name, count_key(name)]
        # Python's floats are fp64, and add fp32 numbers almost exactly. So an extra `drain`, as for a checkpoint, does
        # not change the logged means.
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
        """Adds wall-clock time. Ranks work in parallel, so each adds only its share, and `drain` gives their mean."""
        self.add({"seconds": seconds / self._ranks.world_size, "wait": data_wait / self._ranks.world_size})

    def add_step(self, grad_norm: float) -> None:
        """Counts a step as taken, or as skipped if its gradient norm is not finite."""
        if not self._ranks.is_main:  # all ranks have the same norm, and `drain` would count the step once for each
            return
        if math.isfinite(grad_norm):
            self.add({"steps": 1, "grad_norm": grad_norm})
        else:
            self.add({"skipped": 1})

    def drain(self) -> dict[str, float]:
        """Returns the sums over all ranks since the last call, and resets them. All ranks call this together."""
        per_rank = self._ranks.all_gather({name: self._sums[name] for name in self._names})
        self._sums.clear()
        return {name: sum(sums[name] for sums in per_rank) for name in self._names}


def train_fields(sums: Mapping[str, float], metrics: Sequence[str]) -> dict[str, Any]:
    """Returns the fields of a `train` line, from the sums since the previous one."""
    return {
        **means_from_sums(sums, metrics),
        "grad_norm": sums["grad_norm"] / sums["steps"] if sums["steps"] else None,
        "skipped_steps": round(sums["skipped"]),
        "audio_seconds_per_second": sums["audio_seconds"] / sums["seconds"],
        "padding": 1 - sums["audio_seconds"] / sums["padded_seconds"] if sums["padded_seconds"] else 0.0,
        "data_wait": sums["wait"] / sums["seconds"],
    }


def epoch_fields(sums: Mapping[str, float]) -> dict[str, Any]:
    """Returns the fields of an `epoch` line, from the sums of that epoch."""
    return {"utterances": round(sums["utterances"]), "audio_seconds": sums["audio_seconds"], "seconds": sums["seconds"]}
