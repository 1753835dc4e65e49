"""Compares two validated jobs, and makes changed copies of one.

A job is the settings of one training run, and the run stores a copy in its folder. That folder may be moved or copied
to another machine, often together with the data. The stored job holds absolute paths, so the functions here also work
out where such a path points after the move.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from accel_asr.job.schema import Job
from accel_asr.job.source import flatten

T = TypeVar("T")


def flat_settings(job: Job) -> dict[str, Any]:
    """Returns every setting of the job as a JSON value, under a dotted key such as `optim.lr`."""
    return flatten(job.model_dump(mode="json"))


def replace_keys(job: Job, section: str, **values: Any) -> Job:
    """Returns a copy of the job with new values for some keys of one section. The values are not validated."""
    new_section = getattr(job, section).model_copy(update=values)
    return job.model_copy(update={section: new_section})


def differences(old: Job, new: Job) -> dict[str, str]:
    """Returns each dotted key that differs, with a description such as "optim.lr (was 0.1, now 0.2)".

    Moving a run does not change its job. So `output_dir` is ignored, and so is a path that has moved along with it.
    """
    before = flat_settings(old)
    after = flat_settings(new)
    # These are the old settings as they would be if every path had moved together with the run.
    moved = flat_settings(_map_paths(old, lambda path: _move_with_run(path, old.output_dir, new.output_dir)))
    changes = {}
    for name in before | after:
        value = after.get(name)
        if name != "output_dir" and value not in (before.get(name), moved.get(name)):
            changes[name] = f"{name} (was {_format_value(before.get(name))}, now {_format_value(value)})"
    return changes


def _format_value(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def relocate(job: Job, run: Path) -> Job:
    """Returns the stored job of a run that has moved to `run`, with its paths updated."""
    return with_moved_paths(job, job.output_dir, run).model_copy(update={"output_dir": run})


def with_moved_paths(section: T, old_run: Path, new_run: Path) -> T:
    """Returns a copy of a job, or of one section, whose paths point to where their files are after the run moved."""
    return _map_paths(section, lambda path: find_moved_path(path, old_run, new_run))


def find_moved_path(path: Path, old_run: Path, new_run: Path) -> Path:
    """Returns a file's new path if it has moved together with the run. If `path` still exists, it is kept."""
    moved = _move_with_run(path, old_run, new_run)
    return moved if not _exists(path) and _exists(moved) else path


def _move_with_run(path: Path, old_run: Path, new_run: Path) -> Path:
    """Returns the path that lies relative to `new_run` as `path` lay relative to `old_run`.

    For example, if the run moved from /a/run to /b/run, then /a/data/train.jsonl gives /b/data/train.jsonl.
    """
    return Path(os.path.normpath(new_run / os.path.relpath(path, old_run)))


def _exists(path: Path) -> bool:
    """Returns whether the path names any file.

    A manifest's name may be a glob such as `shard-*.tar`, or may select one split of a file, as `data.csv#train` does.
    """
    if path.exists():
        return True
    if "*" not in path.name and "#" not in path.name:
        return False
    pattern = path.name.partition("#")[0] or "#"  # a name that starts with "#" leaves "", which glob refuses
    return any(path.parent.glob(pattern))


def _map_paths(value: T, change: Callable[[Path], Path]) -> T:
    """Returns a copy of a job, or of any value in one, with `change` applied to every path inside."""
    result: Any = value
    if isinstance(value, Path):
        result = change(value)
    elif isinstance(value, BaseModel):
        result = value.model_copy(update={name: _map_paths(item, change) for name, item in value})
    elif isinstance(value, dict):
        result = {name: _map_paths(item, change) for name, item in value.items()}
    elif isinstance(value, list):
        result = [_map_paths(item, change) for item in value]
    return result
