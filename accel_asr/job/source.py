"""A job as its user wrote it: a TOML file with `--set` on top, and messages that point into both."""

import copy
import difflib
import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomlkit
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from accel_asr.errors import UserError
from accel_asr.job.schema import ALTERNATIVES, Job
from accel_asr.job.values import FromCommandLine, absolute
from accel_asr.utils import disk

MAX_JOB_BYTES = 1_000_000
_MOST_DEPTH = 20
_TOO_DEEP = f"lists or tables are nested more than {_MOST_DEPTH} deep"
SECTIONS = [name for name in Job.model_fields if name not in ("output_dir", "seed")]

Table = dict[str, Any]
J = TypeVar("J", bound=Job)
S = TypeVar("S", bound=BaseModel)


class JobSource:
    def __init__(self, path: Path, overrides: Sequence[str] = (), *, text: str | None = None) -> None:
        self.path = path
        self.folder = absolute(path).parent
        self.text = disk.read_text(path, "job", MAX_JOB_BYTES) if text is None else text
        try:
            self.table = tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            hint = " Write Windows paths with / or in 'single quotes'." if "\\" in self.text else ""
            line = re.search(r"at line (\d+)", str(error))
            raise UserError(f"{path}{f':{line[1]}' if line else ''}: this is not valid TOML: {error}.{hint}") from None
        except RecursionError:
            raise UserError(f"{path}: {_TOO_DEEP}.") from None
        except ValueError as error:  # such as a number with thousands of digits
            raise UserError(f"{path}: this is not valid TOML: {str(error).partition(';')[0]}.") from None
        if _is_too_deep(self.table):
            raise UserError(f"{path}: {_TOO_DEEP}.")
        for name in self.table:
            if "." in name:  # it could pass for the section's own key
                raise UserError(f'{path}: a job has no key "{name}". Write it without the quotation marks.')
        self.overrides = dict(parse_override(override) for override in overrides)
        for dotted, value in self.overrides.items():
            self._override(dotted, value)
        for name in SECTIONS:
            if not isinstance(self.table.setdefault(name, {}), dict):
                raise UserError(f"{self.place(name)}: {name} is a section. Write [{name}], with its keys below it.")

    @property
    def given(self) -> list[str]:
        """The keys that the user chose, as opposed to defaults."""
        return list(flatten(self.table))

    def _override(self, dotted: str, value: Any) -> None:
        *parents, name = dotted.split(".", 2)
        table = self.table
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise UserError(f"--set {dotted}: {parent} is a value, so it has no keys.")
        table[name] = value
        for other in alternatives(dotted):
            if other not in self.overrides:
                table.pop(other.split(".")[1], None)

    def validate(self, schema: type[J], defaults: Mapping[str, Any]) -> J:
        """Check the job against a family's schema. `defaults` is keyed like `optim.lr`."""
        table, given = copy.deepcopy(self.table), set(self.given)
        for dotted, value in defaults.items():
            if given.isdisjoint([dotted, *alternatives(dotted)]):
                section, name, *inner = dotted.split(".")
                if inner:  # in a table that `true` may stand for
                    held = {} if table[section][name] is True else table[section][name]
                    value = {inner[0]: value, **held} if isinstance(held, dict) else held
                table[section][name] = value
        try:
            return schema.model_validate(table, context={"folder": self.folder})
        except ValidationError as error:
            raise UserError(self._explain(error.errors(), schema)) from None

    def section(self, name: str, schema: type[S]) -> S:
        """One section that no family extends."""
        try:
            return schema.model_validate(self.table[name])
        except ValidationError as error:
            errors: list[Any] = [{**one, "loc": (name, *one["loc"])} for one in error.errors()]
            raise UserError(self._explain(errors, Job)) from None

    def place(self, dotted: str) -> str:
        """Where a key was set: `--set`, or the file and line."""
        if any(f"{dotted}.".startswith(f"{name}.") or name.startswith(f"{dotted}.") for name in self.overrides):
            return "--set"
        # tomllib keeps no positions, so find the shortest start of the file that holds the key.
        lines = self.text.split("\n")[:500]
        for number in range(1, len(lines) + 1):
            try:
                table = tomllib.loads("\n".join(lines[:number]))
            except tomllib.TOMLDecodeError:
                continue
            if dotted in table or dotted in flatten(table):
                return f"{self.path}:{number}"
        return str(self.path)

    def _explain(self, errors: list[ErrorDetails], schema: type[Job]) -> str:
        # A misspelt key also makes the right one go missing; the misspelling is the better message.
        first = min(errors, key=lambda error: error["type"] != "extra_forbidden")
        names = [str(name) for name in first["loc"][: 2 if first["loc"] and first["loc"][0] in SECTIONS else 1]]
        dotted = ".".join(names)
        if first["type"] == "extra_forbidden" and len(first["loc"]) == len(names):
            return f"{self.place(dotted)}: {_unknown_key(names, schema)}"
        if first["type"] == "extra_forbidden":
            known = ", ".join(_inner(names, schema))
            return f'{self.place(dotted)}: {dotted} has no key "{first["loc"][-1]}". Its keys are {known}.'
        if first["type"] == "missing":
            inner = f".{first['loc'][-1]}" * (len(first["loc"]) > len(names))
            return f"{self.path}: {dotted}{inner} is required."
        same_key = [error for error in errors if list(error["loc"][: len(names)]) == names] if names else [first]
        wanted = " or ".join(dict.fromkeys(_wanted(error) for error in same_key)).replace("or should be", "or")
        if not names:
            return f"{self.path}: {wanted}."
        if dotted in SECTIONS:
            return f"{self.path}: [{dotted}] {wanted}."
        shown = json.dumps(first["input"], default=str, ensure_ascii=False)[:80]
        inner = "".join(f".{name}" for name in first["loc"][2:] if name in _inner(names, schema))
        return f"{self.place(dotted)}: {dotted}{inner} {wanted}, not {shown}."


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth > _MOST_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)


def _wanted(error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("a valid ", "a ")
    return message[0].lower() + message[1:].replace("a integer", "a whole number").replace("dictionary", "table")


def _keys(schema: type[BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        if name in SECTIONS:
            yield from (f"{name}.{inner}" for inner in field.annotation.model_fields)  # type: ignore[union-attr]
        yield name


def _inner(names: list[str], schema: Any) -> list[str]:
    """The keys of a table inside a section, such as `model.lora`."""
    for name in names:
        schema = schema.model_fields[name].annotation
    return list(_fields_within(schema))


def _fields_within(kind: Any) -> Iterator[str]:
    yield from kind.model_fields if isinstance(kind, type) and issubclass(kind, BaseModel) else ()
    for inner in get_args(kind):
        yield from _fields_within(inner)


def _unknown_key(names: list[str], schema: type[Job]) -> str:
    *section, name = names
    known = [dotted.split(".") for dotted in _keys(schema)]
    siblings = [path[-1] for path in known if path[:-1] == section]
    message = f'{f"[{section[0]}]" if section else "a job"} has no key "{name}".'
    if elsewhere := [path for path in known if path[-1] == name]:
        home = f"in [{elsewhere[0][0]}]" if len(elsewhere[0]) > 1 else "at the top, before any section"
        return f"{message} It belongs {home}."
    initials = "".join(word[:1] for word in name.lower().split("_"))
    close = difflib.get_close_matches(name.lower(), siblings, 1, 0.7) or [one for one in siblings if one == initials]
    return f'{message} Did you mean "{close[0]}"?' if close else f"{message} Its keys are {', '.join(siblings)}."


def alternatives(dotted: str) -> list[str]:
    for section, *pair in ALTERNATIVES:
        names = [f"{section}.{name}" for name in pair]
        if dotted in names:
            return [name for name in names if name != dotted]
    return []


def parse_override(override: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML or else bare text."""
    dotted, equals, text = (piece.strip() for piece in override.partition("="))
    if not equals or not dotted:
        raise UserError(f'--set takes section.key=value, such as train.epochs=60, not "{override}".')
    try:
        value = tomlkit.value(text).unwrap()
    except tomlkit.exceptions.TOMLKitError:
        value = text
    except RecursionError:
        raise UserError(f"--set {dotted}: {_TOO_DEEP}.") from None
    if _is_too_deep(value):
        raise UserError(f"--set {dotted}: {_TOO_DEEP}.")
    return dotted, _marked(value)


def _marked(value: Any) -> Any:
    if isinstance(value, list):
        return [_marked(item) for item in value]
    if isinstance(value, dict):
        return {name: _marked(item) for name, item in value.items()}
    return FromCommandLine(value) if isinstance(value, str) else value


def flatten(table: Table) -> Table:
    """Keys as `section.key`. Tables inside a section stay whole."""
    flat = {}
    for name, value in table.items():
        if name in SECTIONS and isinstance(value, dict):
            flat.update({f"{name}.{inner}": item for inner, item in value.items()})
        else:
            flat[name] = value
    return flat


def to_toml(job: Job) -> str:
    """Every setting, with absolute paths."""
    return tomlkit.dumps(job.model_dump(mode="json", exclude_none=True))
