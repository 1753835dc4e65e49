"""Resolves the [data] section for commands that read a data set before there is a job for it.

A job is the TOML file that configures a run. This module is in `models/`, and not in `job/`, because some of a job's
defaults come from its model family, which is the code for its kind of model.
"""

from collections.abc import Sequence
from pathlib import Path

from accel_asr.job import DataSection
from accel_asr.job.placeholder import placeholder_job
from accel_asr.job.source import parse_override
from accel_asr.models.resolution import resolve_job


def data_settings(data: Path, overrides: Sequence[str]) -> DataSection:
    """Returns the settings for reading `data`: the defaults, with the `--set data.*` overrides applied."""
    key_by_override = {override: parse_override(override)[0] for override in overrides}
    # data.hold_out_by is left out, because it is refused without data.hold_out, and `init` chooses that key only later.
    data_overrides = [
        override for override, key in key_by_override.items() if key.startswith("data.") and key != "data.hold_out_by"
    ]
    return resolve_job(placeholder_job({"train": str(data)}, data_overrides)).data
