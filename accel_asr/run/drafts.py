"""A job's keys as a commented TOML file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from accel_asr.errors import printable
from accel_asr.job import Job
from accel_asr.job.source import SECTIONS, JobSource
from accel_asr.job.values import absolute
from accel_asr.models.registry import resolve_job

Keys = dict[str, tuple[Any, str]]  # by dotted name: a value, and a comment


def spelled(path: Path, folder: Path) -> str:
    """Relative where the two lie close, so that they can move together."""
    relative = os.path.relpath(path, folder)
    is_near = Path(relative).parts[:2] != ("..", "..") and absolute(relative, folder).resolve() == path.resolve()
    return relative if is_near and not relative.startswith("~") else str(path)


def to_text(keys: Keys, heading: Sequence[str], folder: Path) -> str:
    lines = [f"# {printable(line).replace(chr(10), ' ')}" for line in heading]
    for section in ("", *SECTIONS):
        own = {dotted.rpartition(".")[2]: one for dotted, one in keys.items() if dotted.rpartition(".")[0] == section}
        lines += ["", f"[{section}]"] * bool(section and own)
        for name, (value, comment) in own.items():
            if isinstance(value, dict):
                (table := tomlkit.inline_table()).update(value)
                value = table
            item = tomlkit.item(spelled(value, folder) if isinstance(value, Path) else value)
            lines.append(f"{name} = {item.as_string()}" + f"  # {comment}" * bool(comment))
    return "\n".join(lines) + "\n"


def with_overrides(text: str, overrides: Sequence[str], folder: Path) -> str:
    """The values come from the checked job, where paths are already resolved."""
    source, document = JobSource(folder / "job.toml", overrides, text=text), tomlkit.parse(text)
    job: Job = resolve_job(source)
    for dotted in source.overrides:
        *parents, name = dotted.split(".")[:2]
        table: Any = document.setdefault(parents[0], {}) if parents else document
        value = getattr(getattr(job, parents[0]) if parents else job, name)
        value = value[0] if dotted == "data.train" and len(value) == 1 else value
        dumped = job.model_dump(mode="json", exclude_none=True)
        table[name] = (
            spelled(value, folder) if isinstance(value, Path) else (dumped[parents[0]] if parents else dumped)[name]
        )
        for dropped in set(table) - set(source.table[parents[0]] if parents else table):
            del table[dropped]
    return tomlkit.dumps(document)
