"""Selects a model's tensors by name, with the patterns that `model.freeze` and `checkpoint.exclude` take."""

import re
from collections.abc import Iterable, Mapping, Sequence

from accel_asr.errors import UserError
from accel_asr.utils.text import format_list

_MAX_LISTED_PARTS = 12


def matches(pattern: str, name: str) -> bool:
    """Returns whether a pattern matches a tensor's whole name, or the start of it up to a dot. `*` matches any text.

    So "llm" matches "llm.0.weight", but not "llm_proj.weight".
    """
    literal_pieces = pattern.rstrip(".").split("*")
    expression = ".*".join(re.escape(piece) for piece in literal_pieces)
    return re.match(rf"{expression}(\.|$)", name) is not None


def select(patterns: Sequence[str], aliases: Mapping[str, str], setting: str) -> set[str]:
    """Returns the stored names of the tensors that any of the patterns match.

    A tied tensor has several names, so `aliases` maps every name to the name that its tensor is stored under. A pattern
    that matches nothing raises a `UserError`. `setting` is the key for that message to name, such as "model.freeze".
    """
    selected: set[str] = set()
    for pattern in patterns:
        matched = {stored_name for name, stored_name in aliases.items() if matches(pattern, name)}
        if not matched:
            model_parts = format_list(parts(aliases), _MAX_LISTED_PARTS)
            raise UserError(f'{setting}: "{pattern}" matches no tensor. The parts are {model_parts}.')
        selected |= matched
    return selected


def parts(names: Iterable[str]) -> list[str]:
    """Returns the top-level modules that the tensor names belong to, such as "encoder", each once and in order."""
    return list(dict.fromkeys(name.split(".")[0] for name in names))
