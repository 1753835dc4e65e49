"""JSON Lines, and JSON lists of rows."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from accel_asr.data.formats.fields import row_of
from accel_asr.data.formats.reading import Origin, Part, Reading, Row, in_parts
from accel_asr.data.manifest import DataError, Fault

MAX_LIST_CHARACTERS = 1_000_000_000

_SHAPE = 'Each line is one object, like {"key": "a1", "source": "a1.wav", "target": "hello"}.'
_LIST_START = re.compile(r"\s*\[\s*(?=[{\]])")
_SEPARATOR = re.compile(r"\s*(,?)\s*")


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
    return _list_entries(path, reading) if _LIST_START.match(reading.start(path)) else reading.lines(path)


def _list_entries(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    with reading.text(path) as file:
        text = file.read(MAX_LIST_CHARACTERS + 1)
    if len(text) > MAX_LIST_CHARACTERS:
        raise DataError(Fault(path, 0, f"this list is over {MAX_LIST_CHARACTERS:,} characters. Write JSON Lines."))
    start, line, counted, skip = len(text) - len(text.lstrip().removeprefix("[").lstrip()), 1, 0, json.JSONDecoder()
    while not text.startswith("]", start):
        line, counted = line + text.count("\n", counted, start), start
        try:
            end = skip.raw_decode(text, start)[1]
        except (ValueError, RecursionError) as error:
            raise DataError(Fault(path, getattr(error, "lineno", line), f"this is not JSON ({error}).")) from None
        yield line, text[start:end]
        start = match.end() if (match := _SEPARATOR.match(text, end)) else end
    if text[start + 1 :].strip():
        raise DataError(Fault(path, text.count("\n", 0, start) + 1, "more text follows the end of the JSON list."))


def read(path: Path, reading: Reading) -> Iterator[Part]:
    return in_parts(entries(path, reading), partial(_rows, reading.origin(path, True)))


def _rows(origin: Origin, entry: tuple[int, str]) -> Iterable[Row]:
    try:
        return [row_of(parse(entry[1]), origin, entry[0])]
    except ValueError as error:
        return [Fault(origin.manifest, entry[0], str(error))]
