"""Chooses the precision in which a trained model decodes: in the final test, in `evaluate` and in `transcribe`."""

from dataclasses import dataclass

import torch

from accel_asr.engine.devices import HALF_TYPES, fastest_precision
from accel_asr.job import Job


@dataclass(frozen=True)
class DecodingPrecision:
    """What the job's `decode.precision` and `train.tf32` mean on one device."""

    name: str  # fp32, bf16 or fp16
    tf32: bool  # whether a GPU may compute fp32 products in the faster and less exact TF32

    @classmethod
    def of(cls, job: Job, device: torch.device) -> "DecodingPrecision":
        """Returns the precision in which this job decodes on this device."""
        requested = job.decode.precision
        if requested == "fp32":  # whoever asks for fp32 wants exact results, so TF32 is off too
            return cls(requested, tf32=False)
        if requested != "auto":
            return cls(requested, job.train.tf32)
        # On a GPU, `auto` usually means bf16. A job that trains in fp32 or fp16 has chosen to avoid bf16, so decoding
        # avoids it as well. On any other device, `auto` is always fp32.
        if device.type == "cuda" and job.train.precision in ("fp32", "fp16"):
            return cls(job.train.precision, job.train.tf32)
        return cls(fastest_precision(device), job.train.tf32)

    @property
    def half_type(self) -> torch.dtype | None:
        """The dtype for autocast, or None in fp32."""
        return HALF_TYPES.get(self.name)
