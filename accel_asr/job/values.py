"""The kinds of value that a job holds beyond TOML's own: paths, patterns, intervals and sizes."""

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

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", re.ASCII)


class FromCommandLine(str):
    """Text given with --set. As a path it starts at the current folder, not at the job file."""


def absolute(path: str | Path, start: Path | None = None) -> Path:
    """Links are kept, since clusters reach one disk through several mount points."""
    joined = (start or Path.cwd()) / os.path.expanduser(path)  # noqa: PTH111 - pathlib's raises on "~unknown"
    return joined.resolve() if ".." in joined.parts else joined


def job_path(value: Any, folder: Path | None) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("should be a path, in quotes")
    start = None if isinstance(value, FromCommandLine) else folder
    is_windows = isinstance(value, str) and "\\" in value and not os.path.lexists(absolute(value, start))
    return absolute(str(value).replace("\\", "/") if is_windows else value, start)


def _path(value: Any, info: ValidationInfo) -> Path:
    return job_path(value, (info.context or {}).get("folder"))


def model_source(value: Any, folder: Path | None) -> Path | str:
    """A folder, or else a hub's id with an optional `@revision`."""
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError('should be a hub id, such as "openai/whisper-small", or a folder')
    path = job_path(value, folder)
    return str(value) if not path.exists() and _HUB_ID.fullmatch(str(value)) else path


def _model_source(value: Any, info: ValidationInfo) -> Path | str:
    return model_source(value, (info.context or {}).get("folder"))


def match_keyword(value: Any, words: Iterable[Any]) -> Any:
    """The word that `value` spells in another letter case, such as adamw for AdamW; otherwise `value` itself."""
    spellings = {word.lower(): word for word in words if isinstance(word, str)}
    return spellings.get(value.lower(), value) if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def split_at_commas(value: Any) -> Any:
    return [piece.strip() for piece in value.split(",") if piece.strip()] if isinstance(value, str) else value


def _named_sets(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, list):
        raise ValueError('should be a path, or a table of named sets such as { clean = "a.jsonl", noisy = "b.jsonl" }')
    return value if isinstance(value, dict) else {info.field_name: value}


@dataclass(frozen=True)
class Interval:
    count: float
    unit: str

    def __str__(self) -> str:
        return f"{self.count:.10g} {self.unit}" + ("" if self.count == 1 else "s")

    @property
    def seconds(self) -> float | None:
        return {"second": self.count, "minute": self.count * 60, "hour": self.count * 3600}.get(self.unit)

    def falls_on(self, unit: str, number: int) -> bool:
        return self.unit == unit and self.count > 0 and number % self.count == 0


def _interval(*units: str, example: str) -> PlainValidator:
    def parse(value: Any) -> Interval:
        found = re.fullmatch(r"(\d+(?:\.\d+)?)? *([a-z]+?)?s?", str(value).strip().lower())
        if found and any(found.groups()):
            interval = Interval(float(found[1] or 1), found[2] or "step")
            if interval.unit in units and (interval.seconds is not None or interval.count.is_integer()):
                return interval
        raise ValueError(f"should be a number of steps, or like {example}")

    return PlainValidator(parse)


def byte_count(size: str | int) -> int:
    return int(TypeAdapter(ByteSize).validate_python(size))


def _size(value: str | int) -> str | int:
    try:
        if byte_count(value) > 0:
            return value
    except ValueError:
        pass
    raise ValueError('should be a size, such as "2GB"')


JobPath = Annotated[Path, BeforeValidator(_path)]
ModelSource = Annotated[Path | str, PlainValidator(_model_source), PlainSerializer(str)]
NamedSets = Annotated[dict[str, JobPath], BeforeValidator(_named_sets)]
Names = Annotated[list[str], BeforeValidator(split_at_commas)]
Size = Annotated[str | int, AfterValidator(_size)]
ValidInterval = Annotated[Interval, _interval("step", "epoch", example='"epoch" or "5 epochs"'), PlainSerializer(str)]
SaveInterval = Annotated[
    Interval, _interval("step", "epoch", "second", "minute", "hour", example='"30 minutes"'), PlainSerializer(str)
]
