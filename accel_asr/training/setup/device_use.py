"""What a run tells the user about its device: how full it is, and what would slow it down."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from rich.filesize import decimal

from accel_asr.engine import devices, memory
from accel_asr.engine.plain import Engine
from accel_asr.job import Job
from accel_asr.training.setup.memory_probe import LEAST_STEPS
from accel_asr.utils.text import format_count

_MOSTLY_EMPTY = 1 / 3


@dataclass(frozen=True)
class DeviceUse:
    job: Job
    engine: Engine
    step_bytes: int | None  # of a GPU's memory, if the trial measured it
    epoch_steps: int

    def in_words(self) -> str:
        device = self.engine.device
        total = memory.total(device)
        if device.type != "cuda":
            return (
                f"{device.type} with {format_count(torch.get_num_threads(), 'thread')} and {decimal(total)} of memory"
            )
        text = f"{torch.cuda.get_device_name(device)} with {decimal(total)} of memory"
        if self.step_bytes is None:
            return text if self.job.train.try_batches else f"{text}; a step's use is unknown without train.try_batches"
        return f"{text}; a step uses about {decimal(self.step_bytes)} ({self.step_bytes / total:.0%})"

    def fields(self) -> dict[str, Any]:
        """For the `start` line."""
        device = self.engine.device
        if device.type != "cuda":
            return {}
        name = torch.cuda.get_device_name(device)
        return {"device_name": name, "device_bytes": memory.total(device), "step_bytes": self.step_bytes}

    def advice(self) -> str | None:
        if self.step_bytes is None or self.step_bytes > _MOSTLY_EMPTY * memory.total(self.engine.device):
            return None
        if self.epoch_steps < 2 * LEAST_STEPS:
            return (
                "The GPU is mostly empty. A larger data.batch_seconds would use it, but an epoch has only "
                f"{format_count(self.epoch_steps, 'step')} already."
            )
        replaced = " in place of data.batch_size" if self.job.data.batch_size else ""
        return f'The GPU is mostly empty. In a new run, set data.batch_seconds = "auto"{replaced} to fill it.'

    def warnings(self) -> Iterator[str]:
        job, device = self.job, self.engine.device
        found = [
            devices.unused_gpu_warning(job.train.device, device),
            devices.emulated_bf16_warning(self.engine.precision, device, "train.precision"),
        ]
        if job.data.test:
            found.append(devices.emulated_bf16_warning(job.decode.precision, device, "decode.precision"))
        return filter(None, found)
