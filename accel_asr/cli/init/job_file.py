"""A job's keys as a commented TOML file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel
from tomlkit.items import Item

from accel_asr.job.source import SECTIONS, JobSource, flatten, parse_override
from accel_asr.job.values import absolute
from accel_asr.models.registry import resolve_job
from accel_asr.models.suggestions import CommentedKeys
from accel_asr.utils.text import printable


@dataclass(frozen=True)
class JobTarget:
    """The job file to write, and what `--set` puts into it."""

    path: Path
    overrides: Sequence[str]

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def given(self) -> dict[str, Any]:
        return dict(map(parse_override, self.overrides))

    def text(self, keys: CommentedKeys, heading: Sequence[str] = ()) -> str:
        return to_text(with_overrides(keys, self.overrides, self.path), heading, self.folder)

    def source(self, keys: CommentedKeys) -> JobSource:
        return JobSource(self.path, text=self.text(keys))


def spelled(path: Path, folder: Path) -> str:
    """Relative where the two lie close, so that they can move together."""
    relative = os.path.relpath(path, folder)
    is_near = Path(relative).parts[:2] != ("..", "..") and absolute(relative, folder).resolve() == path.resolve()
    return relative if is_near and not relative.startswith("~") else str(path)


def to_text(keys: CommentedKeys, heading: Sequence[str], folder: Path) -> str:
    lines = [f"# {printable(line).replace(chr(10), ' ')}" for line in heading]
    for section in ("", *SECTIONS):
        own = {dotted.rpartition(".")[2]: one for dotted, one in keys.items() if dotted.rpartition(".")[0] == section}
        lines += ["", f"[{section}]"] * bool(section and own)
        for name, (value, comment) in own.items():
            line = f"{name} = {_inline(value, folder).as_string()}"
            lines.append(f"{line}  # {comment}" if comment else line)
    return "\n".join(lines) + "\n"


def _inline(value: Any, folder: Path) -> Item:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({name: _inline(inner, folder) for name, inner in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(_inline(inner, folder) for inner in value)
        return array
    return tomlkit.item(spelled(value, folder) if isinstance(value, Path) else value)


def with_overrides(keys: CommentedKeys, overrides: Sequence[str], path: Path) -> CommentedKeys:
    """The keys of the job at `path`, with those of `--set` in the form that the user gave them."""
    source = JobSource(path, overrides, text=to_text(keys, [], path.parent))
    job = resolve_job(source)
    merged = CommentedKeys()
    for dotted, value in flatten(source.table).items():
        section, _, name = dotted.rpartition(".")
        if any(given in (dotted, section) or given.startswith(f"{dotted}.") for given in source.overrides):
            checked = getattr(getattr(job, section) if section else job, name)
            merged[dotted] = (_with_paths(value, checked), "")
        else:
            merged[dotted] = keys[dotted]
    return merged


def _with_paths(given: Any, checked: Any) -> Any:
    """A path in `--set` starts at the current folder and one in a job at its file, so the checked one is taken."""
    if isinstance(checked, BaseModel):
        checked = dict(checked)
    if isinstance(given, dict) and isinstance(checked, dict):
        return {name: _with_paths(inner, checked.get(name)) for name, inner in given.items()}
    if isinstance(given, list) and isinstance(checked, list) and len(given) == len(checked):
        return list(map(_with_paths, given, checked))
    if isinstance(checked, list | dict) and len(checked) == 1:  # one manifest may stand for a list or a table
        (only,) = checked.values() if isinstance(checked, dict) else checked
        return _with_paths(given, only)
    return checked if isinstance(checked, Path) else given
