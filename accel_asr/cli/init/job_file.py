"""Formats the keys that `init` has chosen as a TOML job file, each with its comment beside it."""

import os
from collections.abc import Sequence
from pathlib import Path

from accel_asr.job.schema import SECTIONS
from accel_asr.job.source import to_inline_toml
from accel_asr.job.values import absolute
from accel_asr.models.suggestions import CommentedKeys
from accel_asr.utils.text import printable

_TOP_LEVEL = ""  # the "section" of a key that has no dot, such as output_dir


def format_job(keys: CommentedKeys, heading: Sequence[str], job_folder: Path) -> str:
    """Returns the text of a job file that will lie in `job_folder`. The lines of `heading` become comments on top."""
    # A line break in a heading, which may quote a file's name, would end the comment.
    lines = ["# " + printable(line).replace("\n", " ") for line in heading]
    for section in (_TOP_LEVEL, *SECTIONS):
        key_lines = _format_keys(keys, section, job_folder)
        if key_lines and section != _TOP_LEVEL:
            lines += ["", f"[{section}]"]
        lines += key_lines
    return "\n".join(lines) + "\n"


def format_path(path: Path, job_folder: Path) -> str:
    """Returns how a job file spells an absolute path: relative if it lies near the job, so both can move together."""
    relative = os.path.relpath(path, job_folder)
    is_far = Path(relative).parts[:2] == ("..", "..")  # two or more folders up
    # The relative form must also lead back to the same file. It does not if its ".." climbs out of a symbolic link,
    # or if it starts with "~", which a job reads as a home folder.
    if is_far or absolute(relative, job_folder).resolve() != path.resolve() or relative.startswith("~"):
        return str(path)
    return relative


def _format_keys(keys: CommentedKeys, section: str, job_folder: Path) -> list[str]:
    """Returns one line for each of the keys that belong to this section."""
    lines = []
    for dotted, (value, comment) in keys.items():
        key_section, _, name = dotted.rpartition(".")
        if key_section == section:
            item = to_inline_toml(value, lambda path: format_path(path, job_folder))
            line = f"{name} = {item.as_string()}"
            lines.append(f"{line}  # {comment}" if comment else line)
    return lines
