"""Reads manifests of JSON rows: JSON Lines, a JSON list, or objects that each take several lines.

This covers accel-asr's own format, and the manifests of NeMo, WeNet and FunASR, which only name their fields otherwise.
The readers of other JSON formats use the functions here too.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from accel_asr.data.manifests.fields import parse_row
from accel_asr.data.manifests.formats import json_stream
from accel_asr.data.manifests.reading import NumberedLine, Origin, Part, ReadContext, Row, make_parts, weigh_by_length
from accel_asr.data.utterance import Fault

_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_MULTILINE_ROW_START = re.compile(r"\{[ \t]*\n")
_FORMAT_HINT = 'Each line is one object, like {"key": "a1", "source": "a1.wav", "target": "hello"}.'


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of a file of JSON rows, or None if the file is not JSON."""
    if not is_json(path, context):
        return None
    origin = context.make_origin(path, is_json=True)
    return make_parts(read_row_texts(path, context), partial(parse_row_text, origin), weigh_by_length)


def is_json(path: Path, context: ReadContext) -> bool:
    """Returns whether the file has the suffix of JSON, or starts as an object or a list of objects does."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix in (".jsonl", ".json") or _JSON_START.match(context.read_start(path)) is not None


def read_row_texts(path: Path, context: ReadContext) -> Iterator[NumberedLine]:
    """Yields the number of the line on which each row starts, and the row's JSON text."""
    start = context.read_start(path)
    if json_stream.LIST_START.match(start):
        return json_stream.read_list_items(path, context)
    if _MULTILINE_ROW_START.match(start):
        return json_stream.read_consecutive_values(path, context)
    return context.read_lines(path)


def parse_row_text(origin: Origin, numbered_text: NumberedLine) -> Iterable[Row]:
    """Returns a list that holds the utterance, or the fault, that one row's JSON text gives."""
    line, text = numbered_text
    try:
        return [parse_row(parse_object(text), origin, line)]
    except ValueError as error:
        return [Fault(origin.manifest, line, str(error))]


def parse_object(text: str) -> dict[str, Any]:
    """Parses one JSON object. For any other text it raises `ValueError` with a message for the user."""
    try:
        values = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"this is not JSON ({cause}). {_FORMAT_HINT}") from None
    except RecursionError:
        raise ValueError(f"this is nested too deeply. {_FORMAT_HINT}") from None
    if not isinstance(values, dict):
        raise ValueError(f"this is not a JSON object. {_FORMAT_HINT}")
    return values


def _make_dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raises `ValueError` for an object that repeats a name. By default, `json` would silently keep the last value."""
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated_name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f'"{repeated_name}" is given twice.')
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_make_dict_without_repeats)
