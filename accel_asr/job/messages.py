"""Turns pydantic's validation errors for a job into one message that names the key, the cause and the way out.

A job is the TOML file that describes one training run. pydantic locates an error by `loc`, a path into the input such
as `("optim", "lr")`. After the key, `loc` may go on with a list index, a key of an inner table, or pydantic's own label
for a member of a union. An inner table is a table that is the value of a key, such as `model.lora`.
"""

import difflib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from accel_asr.job.schema import SECTIONS, Job

_UNKNOWN_KEY = "extra_forbidden"  # pydantic's names for two types of error
_MISSING_KEY = "missing"
_MAX_QUOTED_CHARACTERS = 80
_MIN_SIMILARITY = 0.7  # difflib's ratio, from 0 to 1, between a misspelt key and the key that is suggested for it


def explain_errors(errors: Sequence[ErrorDetails], schema: type[Job], file: Path, place: Callable[[str], str]) -> str:
    """Returns the message for the most useful of the errors.

    `file` is the job file, and `place` returns where a dotted key was set, such as "job.toml:9" or "--set".
    """
    # A misspelt key also makes the right one go missing. The misspelling is the more useful error.
    error = next((error for error in errors if error["type"] == _UNKNOWN_KEY), errors[0])
    key_path = _key_path(error)
    key = ".".join(key_path)
    inner_location = error["loc"][len(key_path) :]

    if error["type"] == _UNKNOWN_KEY:
        if not inner_location:
            return f"{place(key)}: {_explain_unknown_key(key_path, schema)}"
        known = ", ".join(_inner_keys(key_path, schema))
        return f'{place(key)}: {key} has no key "{inner_location[-1]}". Its keys are {known}.'
    if error["type"] == _MISSING_KEY:
        missing = f"{key}.{inner_location[-1]}" if inner_location else key
        return f"{file}: {missing} is required."  # a missing key has no line to point to
    if not key_path:  # a rule for the whole job
        return f"{file}: {_join_requirements([error])}."

    # A key that takes several types has one error for each of them.
    errors_of_key = [other for other in errors if list(other["loc"][: len(key_path)]) == key_path]
    requirement = _join_requirements(errors_of_key)
    if key in SECTIONS:  # a rule for a whole section
        return f"{file}: [{key}] {requirement}."
    # If the error is inside a key's inner table, this is ".rank" for `model.lora.rank`. The first two entries of `loc`
    # are the section and the key. Of the rest, list indexes and pydantic's union labels are skipped.
    inner_key = "".join(f".{name}" for name in error["loc"][2:] if name in _inner_keys(key_path, schema))
    value = json.dumps(error["input"], default=str, ensure_ascii=False)[:_MAX_QUOTED_CHARACTERS]
    return f"{place(key)}: {key}{inner_key} {requirement}, not {value}."


def _key_path(error: ErrorDetails) -> list[str]:
    """Returns the start of the error's location that names a key: `["optim", "lr"]`, `["seed"]`, or `[]` if none."""
    location = error["loc"]
    length = 2 if location and location[0] in SECTIONS else 1
    return [str(name) for name in location[:length]]


def _join_requirements(errors: Sequence[ErrorDetails]) -> str:
    """Returns one phrase for what the errors ask for, such as "should be a whole number or 'auto'"."""
    distinct = dict.fromkeys(_requirement(error) for error in errors)
    return " or ".join(distinct).replace("or should be", "or")


def _requirement(error: ErrorDetails) -> str:
    """Rewords pydantic's message in TOML's terms: "Input should be a valid dictionary" gives "should be a table"."""
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("a valid ", "a ")
    # The line above has turned "a valid integer" into "a integer".
    return message[0].lower() + message[1:].replace("a integer", "a whole number").replace("dictionary", "table")


def _explain_unknown_key(key_path: list[str], schema: type[Job]) -> str:
    """Says that the key does not exist, and names its right section, the likeliest key, or all keys."""
    *section, name = key_path
    owner = f"[{section[0]}]" if section else "a job"
    message = f'{owner} has no key "{name}".'
    known_paths = list(_key_paths(schema))

    for path in known_paths:
        if path[-1] == name:
            right_place = f"in [{path[0]}]" if len(path) > 1 else "at the top, before any section"
            return f"{message} It belongs {right_place}."

    siblings = [path[-1] for path in known_paths if path[:-1] == section]
    if suggestion := _suggest_key(name.lower(), siblings):
        return f'{message} Did you mean "{suggestion}"?'
    return f"{message} Its keys are {', '.join(siblings)}."


def _suggest_key(name: str, keys: list[str]) -> str | None:
    """Returns the key that is spelt most like the name, or else the key that is its initials (learning_rate: lr)."""
    if similar := difflib.get_close_matches(name, keys, n=1, cutoff=_MIN_SIMILARITY):
        return similar[0]
    initials = "".join(word[:1] for word in name.split("_"))
    return initials if initials in keys else None


def _key_paths(schema: type[Job]) -> Iterator[list[str]]:
    """Yields every key and every section of a job, such as `["seed"]`, `["optim", "lr"]` and `["optim"]`."""
    for name, field in schema.model_fields.items():
        if name in SECTIONS:
            section: Any = field.annotation
            for key in section.model_fields:
                yield [name, key]
        yield [name]


def _inner_keys(key_path: list[str], schema: type[Job]) -> list[str]:
    """Returns the keys of a table that is the value of a key, such as those of `model.lora`."""
    annotation: Any = schema
    for name in key_path:
        annotation = annotation.model_fields[name].annotation
    return list(_field_names(annotation))


def _field_names(annotation: Any) -> Iterator[str]:
    """Yields the field names of every pydantic model in a type annotation, looking inside unions and lists."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield from annotation.model_fields
    for argument in get_args(annotation):
        yield from _field_names(argument)
