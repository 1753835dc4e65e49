"""JSON Lines, and JSON lists of rows."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from accel_asr.data.formats.fields import row_of
from accel_asr.data.formats.reading import MAX_LINE_CHARACTERS, Origin, Part, Reading, Row, by_characters, in_parts
from accel_asr.data.manifest import DataError, Fault

_SHAPE = 'Each line is one object, like {"key": "a1", "source": "a1.wav", "target": "hello"}.'
_LIST_START = re.compile(r"\s*\[\s*(?=[{\]])")
_SEPARATOR = re.compile(r"\s*,?\s*")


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


class _Cursor:
    """A place in a file, with a little more than the longest row in memory ahead of it."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.text, self.at, self.line = "", 0, 1
        self.move_to(0)

    def move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at
        if len(self.text) - at <= MAX_LINE_CHARACTERS and (more := self._file.read(2 * MAX_LINE_CHARACTERS)):
            self.text, self.at = self.text[at:] + more, 0

    def skip(self, pattern: re.Pattern[str]) -> None:
        if found := pattern.match(self.text, self.at):
            self.move_to(found.end())


def _list_entries(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    too_long = f"the row is over {MAX_LINE_CHARACTERS:,} characters long"
    skipper = json.JSONDecoder()
    with reading.text(path) as file:
        cursor = _Cursor(file)
        cursor.skip(_LIST_START)
        while not cursor.text.startswith("]", cursor.at):
            try:
                end = skipper.raw_decode(cursor.text, cursor.at)[1]
            except RecursionError:
                raise DataError(Fault(path, cursor.line, "this is nested too deeply.")) from None
            except ValueError as error:
                at, why = getattr(error, "pos", cursor.at), getattr(error, "msg", str(error))
                is_cut = len(cursor.text) - cursor.at > MAX_LINE_CHARACTERS and why.startswith("Unterminated")
                if is_cut or at - cursor.at > MAX_LINE_CHARACTERS:
                    raise DataError(Fault(path, cursor.line, f"{too_long}.")) from None
                cursor.move_to(at)
                raise DataError(Fault(path, cursor.line, f"this is not JSON ({why.removesuffix(' at')}).")) from None
            if end - cursor.at > MAX_LINE_CHARACTERS:
                raise DataError(Fault(path, cursor.line, f"{too_long}."))
            yield cursor.line, cursor.text[cursor.at : end]
            cursor.move_to(end)
            cursor.skip(_SEPARATOR)
        if cursor.text[cursor.at + 1 :].strip() or file.read(1):
            raise DataError(Fault(path, cursor.line, "more text follows the end of the JSON list."))


def read(path: Path, reading: Reading) -> Iterator[Part]:
    return in_parts(entries(path, reading), partial(_rows, reading.origin(path, True)), by_characters)


def _rows(origin: Origin, entry: tuple[int, str]) -> Iterable[Row]:
    try:
        return [row_of(parse(entry[1]), origin, entry[0])]
    except ValueError as error:
        return [Fault(origin.manifest, entry[0], str(error))]
