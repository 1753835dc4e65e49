"""Reads `--set` overrides when there is no job file, by applying them to a minimal placeholder job.

A job is the TOML file that describes one training run. Its schema is also what validates the keys of `--set`.
"""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomlkit

from accel_asr.errors import UserError
from accel_asr.job.schema import TrainSection
from accel_asr.job.source import JobSource, parse_override

DEVICE = "train.device"

_PLACEHOLDER_PATH = Path("job.toml")  # only messages show it


def placeholder_job(
    data: Mapping[str, object], overrides: Sequence[str], model: Mapping[str, str] | None = None
) -> JobSource:
    """Returns a minimal job with these [data] and [model] keys, for commands that take a manifest or a model."""
    # The schema requires an `output_dir` and a length of training, so both get dummy values.
    text = tomlkit.dumps({"output_dir": "-", "data": data, "model": model or {}, "train": {"steps": 1}})
    return JobSource(_PLACEHOLDER_PATH, overrides, text=text)


def device_setting(overrides: Sequence[str], job_file: Path | None = None) -> str:
    """Returns `train.device` from the overrides, or else from `job_file`, or else its default.

    This one key is read by itself because the ranks need it to form their process group, before the whole job is read.
    """
    device_overrides = [override for override in overrides if parse_override(override)[0] == DEVICE]
    if not device_overrides and job_file is not None:
        with contextlib.suppress(UserError):  # a faulty job is reported later, when the whole of it is read
            return JobSource(job_file).section("train", TrainSection).device
    source = JobSource(_PLACEHOLDER_PATH, device_overrides, text="train.steps = 1")  # [train] needs steps or epochs
    return source.section("train", TrainSection).device
