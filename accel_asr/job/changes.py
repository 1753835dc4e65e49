"""How two jobs differ, and what a job's paths mean after its run has moved."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from accel_asr.job.schema import Job
from accel_asr.job.source import flatten

T = TypeVar("T")


def _with_paths(value: T, change: Callable[[Path], Path]) -> T:
    result: Any = value
    if isinstance(value, Path):
        result = change(value)
    elif isinstance(value, BaseModel):
        result = value.model_copy(update={name: _with_paths(item, change) for name, item in value})
    elif isinstance(value, dict):
        result = {name: _with_paths(item, change) for name, item in value.items()}
    elif isinstance(value, list):
        result = [_with_paths(item, change) for item in value]
    return result


def _carried(path: Path, old_run: Path, new_run: Path) -> Path:
    return Path(os.path.normpath(new_run / os.path.relpath(path, old_run)))


def found_again(path: Path, old_run: Path, new_run: Path) -> Path:
    """A path that is gone is looked for where it would be had it moved along with the run."""
    moved = _carried(path, old_run, new_run)
    return moved if not _is_there(path) and _is_there(moved) else path


def _is_there(path: Path) -> bool:
    """A manifest may be a pattern, or end in the name of a split."""
    return path.exists() or (
        bool({"*", "#"} & set(path.name)) and any(path.parent.glob(path.name.partition("#")[0] or "#"))
    )


def relocated(section: T, old_run: Path, new_run: Path) -> T:
    """A job, or a section of one, after its run has moved."""
    return _with_paths(section, lambda path: found_again(path, old_run, new_run))


def relocate(job: Job, run: Path) -> Job:
    """The job of a run that now lies at `run`."""
    return relocated(job, job.output_dir, run).model_copy(update={"output_dir": run})


def flat_settings(job: Job) -> dict[str, Any]:
    return flatten(job.model_dump(mode="json"))


def differences(old: Job, new: Job) -> dict[str, str]:
    """Each key that differs, with both values in words. A path that moved along with the run is the same."""
    before, after = flat_settings(old), flat_settings(new)
    moved = flat_settings(_with_paths(old, lambda path: _carried(path, old.output_dir, new.output_dir)))
    return {
        name: f"{name} (was {_shown(before.get(name))}, now {_shown(after.get(name))})"
        for name in {**before, **after}
        if name != "output_dir" and after.get(name) not in (before.get(name), moved.get(name))
    }


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def updated(job: Job, section: str, **values: Any) -> Job:
    return job.model_copy(update={section: getattr(job, section).model_copy(update=values)})
