"""Reads and writes `run.json`, the record of a run's status and of the job that it began with."""

import json
import logging
from typing import Literal

from pydantic import BaseModel, ValidationError

from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import disk

logger = logging.getLogger(__name__)

Status = Literal["running", "stopped", "failed", "finished"]


class RunRecord(BaseModel):
    """The content of `run.json`. A killed run still says "running" here, so ask `lock.is_live` whether it is."""

    status: Status = "running"
    step: int = 0  # the step of the newest checkpoint when the status was set
    reason: str = ""  # why the run stopped, failed or finished early
    began_with: str  # the job of the first launch, as TOML with all defaults filled in
    given: list[str]  # the keys of that job that the user set, as opposed to defaults
    # `resume --exclude PATTERN` resets the matching tensors. This holds the patterns of each such resume, by the step
    # that it resumed from, so that the reset is repeated if the run has to resume from that checkpoint again.
    restarts: dict[int, list[str]] = {}


def read_record(run: RunDir) -> RunRecord | None:
    """Returns the run's record, or None if the file is missing or is not a valid record."""
    try:
        return RunRecord.model_validate_json(run.record_file.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        logger.debug("Ignoring %s, which is not a valid record: %s", run.record_file, error)
        return None


def write_record(run: RunDir, record: RunRecord) -> None:
    disk.write_file(run.record_file, json.dumps(record.model_dump(), indent=1).encode() + b"\n")


def set_status(run: RunDir, status: Status, step: int, reason: str = "") -> None:
    """Updates the existing record. Once the run has ended, this also removes its stop file."""
    record = read_record(run)
    assert record is not None
    write_record(run, record.model_copy(update={"status": status, "step": step, "reason": reason}))
    if status != "running":
        run.stop_file.unlink(missing_ok=True)
