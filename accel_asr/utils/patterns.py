"""Patterns that pick tensors by name, as in `model.freeze` and `checkpoint.exclude`."""

import re
from collections.abc import Iterable, Mapping, Sequence

from accel_asr.errors import UserError
from accel_asr.utils.text import format_list


def matches(pattern: str, name: str) -> bool:
    """A pattern covers a whole name, or its start up to a dot. `*` stands for any text."""
    body = ".*".join(re.escape(piece) for piece in pattern.rstrip(".").split("*"))
    return re.match(rf"{body}(\.|$)", name) is not None


def select(patterns: Sequence[str], aliases: Mapping[str, str], setting: str) -> set[str]:
    """The tensors that the patterns cover. `aliases` maps each name of a tensor to the one it is stored under."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = {stored for name, stored in aliases.items() if matches(pattern, name)}
        if not found:
            raise UserError(
                f'{setting}: "{pattern}" matches no tensor. The parts are {format_list(parts(aliases), 12)}.'
            )
        chosen |= found
    return chosen


def parts(names: Iterable[str]) -> list[str]:
    """The top-level parts of a model, in order."""
    return list(dict.fromkeys(name.split(".")[0] for name in names))
