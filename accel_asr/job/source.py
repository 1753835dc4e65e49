"""Reads a job as its user wrote it: a TOML file, with the overrides of `--set` on top.

A `JobSource` holds the job before validation. It remembers where each key was set, so that an error can point to the
line of the file or to `--set`. A "dotted key" is a key with its section, such as `optim.lr`. A "table" is a TOML
table, parsed into a dict. Two keys are "alternatives" if a job may have only one of them, like `train.epochs` and
`train.steps`.
"""

import copy
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import tomlkit
from pydantic import BaseModel, ValidationError
from tomlkit.items import Item

from accel_asr.errors import UserError
from accel_asr.job.messages import explain_errors
from accel_asr.job.schema import ALTERNATIVES, SECTIONS, Job
from accel_asr.job.values import FromCommandLine, absolute
from accel_asr.utils import disk

MAX_JOB_BYTES = 1_000_000  # far above any real job, so a larger file is not one
_MAX_DEPTH = 20  # also far above any real job; without a limit, deep nesting would end in a `RecursionError`
_MAX_SEARCHED_LINES = 500  # finding a key's line takes quadratic time, so an error further down gets no line number
_TOO_DEEP = f"lists or tables are nested more than {_MAX_DEPTH} deep"

Table = dict[str, Any]
JobT = TypeVar("JobT", bound=Job)
SectionT = TypeVar("SectionT", bound=BaseModel)


class JobSource:
    """A parsed job that is not yet validated, and has no defaults filled in.

    Treat it as read-only. `with_section` and `with_defaults` return changed copies.

    Attributes:
        path: The job file, as messages name it.
        folder: The absolute folder of that file, where relative paths start.
        text: The file's content.
        overrides: The values of `--set`, by dotted key.
        table: The parsed file with the overrides applied. It has a table for every section, empty if need be.
    """

    def __init__(self, path: Path, overrides: Sequence[str] = (), *, text: str | None = None) -> None:
        """Reads the file at `path`, unless `text` gives its content. Each override is a "key=value" string."""
        self.path = path
        self.folder = absolute(path).parent
        self.text = disk.read_text(path, "job", MAX_JOB_BYTES) if text is None else text
        self.table = _parse_toml(self.text, path)
        self.overrides = dict(parse_override(override) for override in overrides)
        for dotted, value in self.overrides.items():
            self._apply_override(dotted, value)
        for name in SECTIONS:
            section = self.table.setdefault(name, {})
            if not isinstance(section, dict):
                raise UserError(f"{self.place(name)}: {name} is a section. Write [{name}], with its keys below it.")

    def _apply_override(self, dotted: str, value: Any) -> None:
        """Sets one key, and removes its alternative from the file: `--set train.steps` replaces `train.epochs`."""
        # A key lies at most in a section and one inner table, so any further dots belong to its name. For example,
        # `model.init_rename.net.head` sets the key "net.head" of the table `model.init_rename`.
        *parents, name = dotted.split(".", 2)
        table = self.table
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise UserError(f"--set {dotted}: {parent} is a value, so it has no keys.")
        table[name] = value
        for alternative in _alternatives(dotted):
            if alternative not in self.overrides:  # if --set gives both, both stay, and validation refuses them
                table.pop(alternative.partition(".")[2], None)

    @property
    def user_keys(self) -> list[str]:
        """The dotted keys that the file or `--set` sets, as opposed to those left at their defaults."""
        return list(flatten(self.table))

    def with_section(self, name: str, section: Mapping[str, Any]) -> Self:
        """Returns a copy of this source in which `section` replaces the whole section of that name."""
        source = copy.copy(self)
        source.table = copy.deepcopy({**self.table, name: dict(section)})
        return source

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Returns a copy of this source with `defaults`, given by dotted key, filled in where a key is not set."""
        source = copy.copy(self)
        source.table = copy.deepcopy(self.table)
        for dotted, value in defaults.items():
            section, name = dotted.split(".")
            source.table[section].setdefault(name, value)
        return source

    def validate(self, schema: type[JobT], defaults: Mapping[str, Any]) -> JobT:
        """Returns the job, validated against the schema of a model family, or raises `UserError`.

        `defaults` holds the family's own defaults, by dotted key. A default is skipped if the job sets that key or its
        alternative.
        """
        table = copy.deepcopy(self.table)
        given_keys = set(self.user_keys)
        for dotted, value in defaults.items():
            if given_keys.isdisjoint([dotted, *_alternatives(dotted)]):
                _set_default(table, dotted, value)
        try:
            return schema.model_validate(table, context={"folder": self.folder})
        except ValidationError as error:
            raise UserError(explain_errors(error.errors(), schema, self.path, self.place)) from None

    def section(self, name: str, schema: type[SectionT]) -> SectionT:
        """Validates and returns one section alone, without loading the model family (Whisper, Conformer and so on).

        So it must be a section that no family adds keys to.
        """
        try:
            return schema.model_validate(self.table[name])
        except ValidationError as error:
            errors = error.errors()
            # `explain_errors` expects locations within a whole job, which start with the section's name.
            for details in errors:
                details["loc"] = (name, *details["loc"])
            raise UserError(explain_errors(errors, Job, self.path, self.place)) from None

    def place(self, dotted: str) -> str:
        """Returns where a key or a section was set, to start a message with: "--set", or the file and its line."""
        # An override may have set a table that holds the key, or a key inside the table that `dotted` names.
        if any(_is_within(dotted, name) or _is_within(name, dotted) for name in self.overrides):
            return "--set"
        line = _find_line(self.text, dotted)
        return f"{self.path}:{line}" if line else str(self.path)


def parse_override(override: str) -> tuple[str, Any]:
    """Splits a "key=value" of `--set` into its dotted key and its value. A value that is not TOML is taken as text."""
    dotted, equals_sign, text = (piece.strip() for piece in override.partition("="))
    if not equals_sign or not dotted:
        raise UserError(f'--set takes section.key=value, such as train.epochs=60, not "{override}".')
    try:
        value = tomlkit.value(text).unwrap()
    except tomlkit.exceptions.TOMLKitError:
        value = text
    except RecursionError:
        raise UserError(f"--set {dotted}: {_TOO_DEEP}.") from None
    if _is_too_deep(value):
        raise UserError(f"--set {dotted}: {_TOO_DEEP}.")
    return dotted, _mark_from_command_line(value)


def flatten(table: Table) -> Table:
    """Returns the values of a job's table by dotted key. A table inside a section stays one value."""
    flat = {}
    for name, value in table.items():
        if name in SECTIONS and isinstance(value, dict):
            flat.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            flat[name] = value
    return flat


def to_toml(job: Job) -> str:
    """Returns a validated job as TOML, with every setting spelled out and every path absolute."""
    return tomlkit.dumps(job.model_dump(mode="json", exclude_none=True))


def to_inline_toml(value: Any, format_path: Callable[[Path], str] = str) -> Item:
    """Converts a value to a TOML item that fits on one line. `format_path` spells each path in it."""
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: to_inline_toml(item, format_path) for key, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(to_inline_toml(item, format_path) for item in value)
        return array
    return tomlkit.item(format_path(value) if isinstance(value, Path) else value)


def _parse_toml(text: str, path: Path) -> Table:
    """Parses the text of a job file. `path` is only for the messages."""
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        place = f"{path}:{line[1]}" if line else path
        # Between double quotes a backslash starts an escape, so a path like "C:\Users" is not valid TOML.
        hint = " Write Windows paths with / or in 'single quotes'." if "\\" in text else ""
        raise UserError(f"{place}: this is not valid TOML: {error}.{hint}") from None
    except RecursionError:
        raise UserError(f"{path}: {_TOO_DEEP}.") from None
    except ValueError as error:  # such as a number with thousands of digits
        cause = str(error).partition(";")[0]  # what follows is advice for Python programmers
        raise UserError(f"{path}: this is not valid TOML: {cause}.") from None
    if _is_too_deep(table):
        raise UserError(f"{path}: {_TOO_DEEP}.")
    for name in table:
        # Once flattened, a quoted top-level key such as "model.code_dir" would pass for the key of that section.
        if "." in name:
            raise UserError(f'{path}: a job has no key "{name}". Write it without the quotation marks.')
    return table


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth > _MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)


def _mark_from_command_line(value: Any) -> Any:
    """Marks every string in a value of `--set`. A relative path that is marked starts at the current folder."""
    if isinstance(value, list):
        return [_mark_from_command_line(item) for item in value]
    if isinstance(value, dict):
        return {name: _mark_from_command_line(item) for name, item in value.items()}
    return FromCommandLine(value) if isinstance(value, str) else value


def _alternatives(dotted: str) -> list[str]:
    """Returns the dotted keys that set the same thing in another way, such as `train.steps` for `train.epochs`."""
    for section, *names in ALTERNATIVES:
        group = [f"{section}.{name}" for name in names]
        if dotted in group:
            return [other for other in group if other != dotted]
    return []


def _set_default(table: Table, dotted: str, value: Any) -> None:
    """Writes a default into a job's table. Its key may lie in an inner table, as `model.lora.rank` does."""
    section, name, *inner_path = dotted.split(".")
    if not inner_path:
        table[section][name] = value
        return
    inner_table = table[section][name]
    if inner_table is True:  # `lora = true` is short for a table with nothing but defaults
        inner_table = {}
    if isinstance(inner_table, dict):  # any other value, such as `lora = false`, gets no defaults
        table[section][name] = {inner_path[0]: value, **inner_table}  # the user's own value wins


def _is_within(dotted: str, parent: str) -> bool:
    """Returns whether a dotted key is `parent`, or lies inside it."""
    return dotted == parent or dotted.startswith(f"{parent}.")


def _find_line(text: str, dotted: str) -> int | None:
    """Returns the number of the line of a job file that sets a key or opens a section, or None if none does."""
    # tomllib keeps no positions, so this parses the first 1, 2, 3, ... lines until they hold the key.
    lines = text.split("\n")[:_MAX_SEARCHED_LINES]
    for number in range(1, len(lines) + 1):
        try:
            table = tomllib.loads("\n".join(lines[:number]))
        except tomllib.TOMLDecodeError:  # the cut fell inside a value that spans several lines
            continue
        if dotted in table or dotted in flatten(table):
            return number
    return None
