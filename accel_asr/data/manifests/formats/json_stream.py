"""Cutting a JSON file that is not one row a line into the text of its rows, without holding the whole of it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from accel_asr.data.manifests.reading import MAX_LINE_CHARACTERS, NOT_TEXT, Reading
from accel_asr.data.utterance import DataError, Fault

LIST_START = re.compile(r"\s*\[\s*(?=[{\]])")

_SPACE, _COMMA, _COLON = re.compile(r"\s*"), re.compile(r"\s*,?\s*"), re.compile(r"\s*:\s*")
_OBJECT_START, _OBJECT_END = re.compile(r"\s*\{\s*"), re.compile(r"\}\s*")
_TOO_LONG = f"the row is over {MAX_LINE_CHARACTERS:,} characters long."
_SKIPPER = json.JSONDecoder()


class _Cursor:
    """A place in a file, with a little more than the longest row in memory ahead of it."""

    def __init__(self, file: IO[str], path: Path, reading: Reading) -> None:
        self._file, self._path, self._options = file, path, reading.options
        self._text, self._at = "", 0
        self.line = 1
        self._move_to(0)

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at
        if len(self._text) - at <= MAX_LINE_CHARACTERS and (more := self._file.read(2 * MAX_LINE_CHARACTERS)):
            self._text, self._at = self._text[at:] + more, 0

    @property
    def next_character(self) -> str:
        return self._text[self._at : self._at + 1]

    def error(self, message: str) -> DataError:
        return DataError(Fault(self._path, self.line, message))

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if found := pattern.match(self._text, self._at):
            self._move_to(found.end())
        return found is not None

    def take_value(self) -> str:
        """The text of the JSON value that starts here."""
        try:
            end = _SKIPPER.raw_decode(self._text, self._at)[1]
        except RecursionError:
            raise self.error("this is nested too deeply.") from None
        except ValueError as error:
            at, why = getattr(error, "pos", self._at), getattr(error, "msg", str(error))
            is_cut = len(self._text) - self._at > MAX_LINE_CHARACTERS and why.startswith("Unterminated")
            if is_cut or at - self._at > MAX_LINE_CHARACTERS:
                raise self.error(_TOO_LONG) from None
            self._move_to(at)
            raise self.error(f"this is not JSON ({why.removesuffix(' at')}).") from None
        if end - self._at > MAX_LINE_CHARACTERS:
            raise self.error(_TOO_LONG)
        text = self._text[self._at : end]
        if not text.isascii() and NOT_TEXT.search(text):
            raise self.error(self._options.wrong_encoding)
        self._move_to(end)
        return text


def list_items(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    """Each with the line that it starts on."""
    with reading.text(path) as file:
        cursor = _Cursor(file, path, reading)
        cursor.skip(LIST_START)
        while cursor.next_character != "]":
            yield cursor.line, cursor.take_value()
            cursor.skip(_COMMA)
        cursor.skip(re.compile(r"\]\s*"))
        if cursor.next_character:
            raise cursor.error("more text follows the end of the JSON list.")


def values_in_turn(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    """Rows that follow each other and take several lines each, as jq writes them."""
    with reading.text(path) as file:
        cursor = _Cursor(file, path, reading)
        cursor.skip(_SPACE)
        while cursor.next_character:
            yield cursor.line, cursor.take_value()
            cursor.skip(_COMMA)


def object_items(path: Path, reading: Reading) -> Iterator[tuple[int, str, str]]:
    """The line, the name and the value's text of each item of an object, or of several objects in turn."""
    with reading.text(path) as file:
        cursor = _Cursor(file, path, reading)
        while cursor.skip(_OBJECT_START):
            while not cursor.skip(_OBJECT_END):
                line, name = cursor.line, json.loads(cursor.take_value())
                if not isinstance(name, str) or not cursor.skip(_COLON):
                    raise cursor.error('this is not JSON. A row looks like "a1": {"wav": "a1.wav", "words": "hello"}.')
                yield line, name, cursor.take_value()
                cursor.skip(_COMMA)
        if cursor.next_character:
            raise cursor.error("more text follows the end of the JSON object.")
