"""Holds the arguments of `init`, and merges its `--set` overrides into the keys that it suggests.

The suggested keys are `CommentedKeys`: a dict from a dotted key, such as `optim.lr`, to its value and its comment.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from accel_asr.cli.init.job_file import format_job
from accel_asr.job.source import JobSource, flatten, parse_override
from accel_asr.models.resolution import resolve_job
from accel_asr.models.suggestions import CommentedKeys


class JobDraft(NamedTuple):
    """The content of the job file to write, and the notes to print below it."""

    text: str
    notes: list[str]


@dataclass(frozen=True)
class InitRequest:
    """What the user asked `init` for. The paths are absolute."""

    data: Path  # a manifest, a corpus's folder, or a config to translate
    family: str | None  # --family
    pretrained: str | None  # --pretrained
    job_path: Path  # the file to write
    overrides: Sequence[str]  # each "key=value" of --set

    @property
    def job_folder(self) -> Path:
        return self.job_path.parent

    @property
    def user_settings(self) -> dict[str, Any]:
        """The values of --set, by dotted key."""
        return dict(parse_override(override) for override in self.overrides)

    def is_overridden(self, dotted: str) -> bool:
        """Returns whether --set gives the key, a part of it, or its whole section."""
        return any(_sets_key(override_key, dotted) for override_key in self.user_settings)

    def job_text(self, keys: CommentedKeys, heading: Sequence[str] = ()) -> str:
        """Returns the text of a job file with these keys, and the overrides on top. An invalid job is refused."""
        return format_job(self._merge_overrides(keys), heading, self.job_folder)

    def job_source(self, keys: CommentedKeys) -> JobSource:
        """Returns the job with these keys and the overrides, as `train` would read it from the written file."""
        return JobSource(self.job_path, text=self.job_text(keys))

    def _merge_overrides(self, keys: CommentedKeys) -> CommentedKeys:
        """Returns the keys with the overrides applied. An overridden key loses its comment."""
        source = JobSource(self.job_path, self.overrides, text=format_job(keys, [], self.job_folder))
        # This refuses an invalid job. It also gives the validated values, in which all paths are absolute.
        job = resolve_job(source)
        merged: CommentedKeys = {}
        for dotted, value in flatten(source.table).items():
            section, _, name = dotted.rpartition(".")
            if not any(_sets_key(override_key, dotted) for override_key in source.overrides):
                merged[dotted] = keys[dotted]  # not overridden, so the suggestion and its comment stay
            elif dotted == "model.family":
                merged[dotted] = (job.model.family, "")  # a built-in family's name is written in lower case
            else:
                owner = getattr(job, section) if section else job  # a key such as `seed` has no section
                validated = getattr(owner, name)
                merged[dotted] = (_with_absolute_paths(value, validated), "")
        return merged


def _sets_key(override_key: str, dotted: str) -> bool:
    """Returns whether an override sets the key `dotted`.

    For example, `data.valid` is set by an override of `data.valid`, of `data`, or of `data.valid.noisy`.
    """
    section = dotted.rpartition(".")[0]
    return override_key in (dotted, section) or override_key.startswith(f"{dotted}.")


def _with_absolute_paths(value: Any, validated: Any) -> Any:
    """Returns a value of --set in the form that the user wrote it, but with the paths of its validated form.

    A relative path in --set starts at the current folder, and would mean another file if it were copied into a job.
    `value` and `validated` are therefore walked side by side. For `--set data.train=a.jsonl`, `value` is "a.jsonl",
    `validated` is `[Path("/cwd/a.jsonl")]`, and the result is `Path("/cwd/a.jsonl")`.
    """
    if isinstance(validated, BaseModel):
        validated = dict(validated)
    if isinstance(value, dict) and isinstance(validated, dict):
        return {name: _with_absolute_paths(item, validated.get(name)) for name, item in value.items()}
    if isinstance(value, list) and isinstance(validated, list) and len(value) == len(validated):
        return list(map(_with_absolute_paths, value, validated))
    # Validation turns a single manifest into a list or a dict with one item.
    if isinstance(validated, list | dict) and len(validated) == 1:
        (only_item,) = validated.values() if isinstance(validated, dict) else validated
        return _with_absolute_paths(value, only_item)
    return validated if isinstance(validated, Path) else value
