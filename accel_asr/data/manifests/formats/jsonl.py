"""JSON Lines, and JSON lists of rows."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from accel_asr.data.manifests.fields import row_of
from accel_asr.data.manifests.formats import json_stream as json_values
from accel_asr.data.manifests.reading import Origin, Part, Reading, Row, by_characters, in_parts
from accel_asr.data.utterance import Fault

_SHAPE = 'Each line is one object, like {"key": "a1", "source": "a1.wav", "target": "hello"}.'
_SPREAD_ROW = re.compile(r"\{[ \t]*\n")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a repeated name, `json` would silently keep the last."""
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError(f'"{Counter(name for name, _ in pairs).most_common(1)[0][0]}" is given twice.')
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def parse(text: str) -> dict[str, Any]:
    try:
        values = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"this is not JSON ({why}). {_SHAPE}") from None
    except RecursionError:
        raise ValueError(f"this is nested too deeply. {_SHAPE}") from None
    if not isinstance(values, dict):
        raise ValueError(f"this is not a JSON object. {_SHAPE}")
    return values


def entries(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    """The text of each row, and the line that it starts on."""
    start = reading.start(path)
    if json_values.LIST_START.match(start):
        return json_values.list_items(path, reading)
    if _SPREAD_ROW.match(start):
        return json_values.values_in_turn(path, reading)
    return reading.lines(path)


def read(path: Path, reading: Reading) -> Iterator[Part]:
    return in_parts(entries(path, reading), partial(rows, reading.origin(path, True)), by_characters)


def rows(origin: Origin, entry: tuple[int, str]) -> Iterable[Row]:
    try:
        return [row_of(parse(entry[1]), origin, entry[0])]
    except ValueError as error:
        return [Fault(origin.manifest, entry[0], str(error))]
