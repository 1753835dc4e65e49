"""Tells the user how full the training device is, and what would make training on it slow."""

from dataclasses import dataclass
from typing import Any

import torch
from rich.filesize import decimal

from accel_asr.engine import devices, memory
from accel_asr.job import Job
from accel_asr.training.setup.batch_budget import MIN_STEPS_PER_EPOCH
from accel_asr.utils.text import format_count

_MOSTLY_EMPTY_SHARE = 1 / 3  # a rule of thumb: if a step takes no more of the GPU than this, the user gets advice


@dataclass(frozen=True)
class DeviceUse:
    job: Job
    device: torch.device
    step_bytes: int | None  # the GPU memory that a step takes, if the memory probe has measured it
    steps_per_epoch: int

    def describe(self) -> str:
        """Returns the summary's line on the device."""
        total = memory.total_bytes(self.device)
        if self.device.type != "cuda":
            threads = format_count(torch.get_num_threads(), "thread")
            return f"{self.device.type} with {threads} and {decimal(total)} of memory"
        gpu = f"{torch.cuda.get_device_name(self.device)} with {decimal(total)} of memory"
        if self.step_bytes is not None:
            return f"{gpu}; a step uses about {decimal(self.step_bytes)} ({self.step_bytes / total:.0%})"
        if not self.job.train.try_batches:
            return f"{gpu}; a step's use is unknown without train.try_batches"
        return gpu

    def start_fields(self) -> dict[str, Any]:
        """Returns what a GPU adds to the `start` line of `metrics.jsonl`."""
        if self.device.type != "cuda":
            return {}
        return {
            "device_name": torch.cuda.get_device_name(self.device),
            "device_bytes": memory.total_bytes(self.device),
            "step_bytes": self.step_bytes,
        }

    def advice(self) -> str | None:
        """Returns how to use more of a GPU that is mostly empty, or None if it is not."""
        if self.step_bytes is None or self.step_bytes > _MOSTLY_EMPTY_SHARE * memory.total_bytes(self.device):
            return None
        if self.steps_per_epoch < 2 * MIN_STEPS_PER_EPOCH:  # twice the batch size would leave too few steps
            return (
                "The GPU is mostly empty. A larger data.batch_seconds would use it, but an epoch has only "
                f"{format_count(self.steps_per_epoch, 'step')} already."
            )
        replaced = " in place of data.batch_size" if self.job.data.batch_size else ""
        return f'The GPU is mostly empty. In a new run, set data.batch_seconds = "auto"{replaced} to fill it.'

    def warnings(self, train_precision: str) -> list[str]:
        """Returns warnings for a GPU that is left unused, and for bf16 on a device that only emulates it."""
        warnings = [
            devices.unused_gpu_warning(self.job.train.device, self.device),
            devices.emulated_bf16_warning(train_precision, self.device, "train.precision"),
        ]
        if self.job.data.test:  # validation during training uses `train.precision`, but the final test does not
            warnings.append(devices.emulated_bf16_warning(self.job.decode.precision, self.device, "decode.precision"))
        return [warning for warning in warnings if warning]
