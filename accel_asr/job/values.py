"""The types of value that a job can hold beyond TOML's own: paths, model ids, lists of names, intervals and sizes.

A job is the TOML file that describes one training run. Its sections declare their keys with the pydantic annotations at
the end of this file. The validators raise `ValueError` with a phrase such as "should be a path", and the message for
the user puts the key's name before that phrase.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", re.ASCII)  # like "openai/whisper-small@main"
_INTERVAL = re.compile(r"(?P<count>\d+(?:\.\d+)?)? *(?P<unit>[a-z]+?)?s?")  # "500", "epoch" or "1.5 hours"
_SECONDS_PER_UNIT = {"second": 1, "minute": 60, "hour": 3600}


class FromCommandLine(str):
    """Marks a string that was given with --set. As a path it starts at the current folder, not at the job file."""


def absolute(path: str | Path, start: Path | None = None) -> Path:
    """Returns the path with `~` expanded and made absolute from `start`, or else from the current folder.

    Symbolic links are not resolved, since the machines of a cluster may reach one disk through different mount points.
    The exception is a path with a `..`, which cannot be removed correctly without following the links before it.
    """
    joined = (start or Path.cwd()) / os.path.expanduser(path)  # noqa: PTH111 - pathlib raises on "~unknown"
    return joined.resolve() if ".." in joined.parts else joined


def job_path(value: Any, folder: Path | None) -> Path:
    """Returns the absolute path that a value of a job means. `folder` is the folder of the job file."""
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("should be a path, in quotes")
    start = None if isinstance(value, FromCommandLine) else folder
    # A backslash is read as Windows' separator, unless a file really has it in its name.
    if isinstance(value, str) and "\\" in value and not os.path.lexists(absolute(value, start)):
        return absolute(value.replace("\\", "/"), start)
    return absolute(value, start)


def model_source(value: Any, folder: Path | None) -> Path | str:
    """Returns where a pretrained model comes from: a `Path` if it is local, or a `str` if it is an id on a hub.

    An id has the form `[owner/]name[@revision]`. A relative path can have that form too, and wins if it exists.
    """
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError('should be a hub id, such as "openai/whisper-small", or a folder')
    path = job_path(value, folder)
    if not path.exists() and _HUB_ID.fullmatch(str(value)):
        return str(value)
    return path


def match_keyword(value: Any, words: Iterable[Any]) -> Any:
    """Returns the word that equals `value` when letter case is ignored, or else `value` unchanged."""
    if not isinstance(value, str):
        return value
    by_lower_case = {word.lower(): word for word in words if isinstance(word, str)}
    return by_lower_case.get(value.lower(), value)


def join_nested_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Turns `{"a": {"b": 1}}` into `{"a.b": 1}`."""
    joined: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, dict) and value:
            joined |= {f"{name}.{inner_name}": item for inner_name, item in join_nested_keys(value).items()}
        else:
            joined[name] = value
    return joined


def as_list(value: Any) -> Any:
    """Wraps a single value in a list. A list is returned unchanged."""
    return value if isinstance(value, list) else [value]


def split_at_commas(value: Any) -> Any:
    """Splits a string such as "a, b" into a list of names. Any other value is returned unchanged."""
    if not isinstance(value, str):
        return value
    return [name.strip() for name in value.split(",") if name.strip()]


def byte_count(size: str | int) -> int:
    """Returns the number of bytes in a size such as "2GB"."""
    return int(TypeAdapter(ByteSize).validate_python(size))


@dataclass(frozen=True)
class Interval:
    """How often something happens in a run, such as every 5 epochs or every 30 minutes. A count of 0 is never."""

    count: float
    unit: str  # step, epoch, second, minute or hour

    def __str__(self) -> str:
        plural = "" if self.count == 1 else "s"
        return f"{self.count:.10g} {self.unit}{plural}"

    @property
    def seconds(self) -> float | None:
        """The length in seconds, or None if the interval counts steps or epochs."""
        if self.unit not in _SECONDS_PER_UNIT:
            return None
        return self.count * _SECONDS_PER_UNIT[self.unit]

    def falls_on(self, unit: str, number: int) -> bool:
        """Returns whether the interval counts in `unit` and is due at the step or epoch with that number."""
        return self.unit == unit and self.count > 0 and number % self.count == 0


def _interval_validator(*units: str, example: str) -> PlainValidator:
    """Returns a validator that parses an interval in one of these units.

    A bare number counts steps, and a bare unit, such as "epoch", means one of it.
    """

    def parse(value: Any) -> Interval:
        match = _INTERVAL.fullmatch(str(value).strip().lower())
        if match and (match["count"] or match["unit"]):
            interval = Interval(float(match["count"] or 1), match["unit"] or "step")
            is_duration = interval.seconds is not None  # "1.5 hours" is allowed, but not "1.5 epochs"
            if interval.unit in units and (is_duration or interval.count.is_integer()):
                return interval
        raise ValueError(f"should be a number of steps, or like {example}")

    return PlainValidator(parse)


def _job_folder(info: ValidationInfo) -> Path | None:
    """Returns the folder of the job file, which `JobSource.validate` passes to pydantic as context."""
    return (info.context or {}).get("folder")


def validate_path(value: Any, info: ValidationInfo) -> Path:
    return job_path(value, _job_folder(info))


def _validate_model_source(value: Any, info: ValidationInfo) -> Path | str:
    return model_source(value, _job_folder(info))


def _validate_named_sets(value: Any, info: ValidationInfo) -> Any:
    """Turns a single path into a dict of one set, named after the key: `valid = "a"` gives `{"valid": "a"}`."""
    if isinstance(value, list):
        raise ValueError('should be a path, or a table of named sets such as { clean = "a.jsonl", noisy = "b.jsonl" }')
    return value if isinstance(value, dict) else {info.field_name: value}


def _validate_size(value: str | int) -> str | int:
    """Checks that the value is a positive size. It is kept as written, so that a run's copy of the job shows "2GB"."""
    try:
        is_valid = byte_count(value) > 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError('should be a size, such as "2GB"')
    return value


JobPath = Annotated[Path, BeforeValidator(validate_path)]
ModelSource = Annotated[Path | str, PlainValidator(_validate_model_source), PlainSerializer(str)]
NamedSets = Annotated[dict[str, JobPath], BeforeValidator(_validate_named_sets)]
Names = Annotated[list[str], BeforeValidator(split_at_commas)]
Size = Annotated[str | int, AfterValidator(_validate_size)]
ValidationInterval = Annotated[
    Interval, _interval_validator("step", "epoch", example='"epoch" or "5 epochs"'), PlainSerializer(str)
]
SaveInterval = Annotated[
    Interval,
    _interval_validator("step", "epoch", *_SECONDS_PER_UNIT, example='"30 minutes"'),
    PlainSerializer(str),
]
