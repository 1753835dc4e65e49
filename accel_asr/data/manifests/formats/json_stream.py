"""Cuts a JSON file that does not have one row on each line into the text of its rows.

Such a file may be larger than memory, so it is read in blocks. The rows are yielded as text, with the number of the
line on which each starts, since worker processes parse them later. Broken JSON raises `DataError`.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from accel_asr.data.manifests.reading import (
    INVALID_CHARACTER,
    MAX_LINE_CHARACTERS,
    ManifestOptions,
    NumberedLine,
    ReadContext,
)
from accel_asr.data.utterance import DataError, Fault

LIST_START = re.compile(r"\s*\[\s*(?=[{\]])")  # The opening bracket of a list of objects, or of an empty list.

_LIST_END = re.compile(r"\]\s*")
_OBJECT_START = re.compile(r"\s*\{\s*")
_OBJECT_END = re.compile(r"\}\s*")
_WHITESPACE = re.compile(r"\s*")
_OPTIONAL_COMMA = re.compile(r"\s*,?\s*")
_COLON = re.compile(r"\s*:\s*")
_ROW_TOO_LONG = f"the row is over {MAX_LINE_CHARACTERS:,} characters long."
_DECODER = json.JSONDecoder()  # It is used only to find where a value ends.


def read_list_items(path: Path, context: ReadContext) -> Iterator[NumberedLine]:
    """Yields the items of a file that is one JSON list."""
    with context.open_text(path) as file:
        cursor = _Cursor(file, path, context.options)
        cursor.skip(LIST_START)
        while cursor.next_character != "]":
            yield cursor.line, cursor.take_value()
            cursor.skip(_OPTIONAL_COMMA)
        cursor.skip(_LIST_END)
        if cursor.next_character:
            raise cursor.make_error("more text follows the end of the JSON list.")


def read_consecutive_values(path: Path, context: ReadContext) -> Iterator[NumberedLine]:
    """Yields values that follow each other with no list around them and may take several lines, as jq writes them."""
    with context.open_text(path) as file:
        cursor = _Cursor(file, path, context.options)
        cursor.skip(_WHITESPACE)
        while cursor.next_character:
            yield cursor.line, cursor.take_value()
            cursor.skip(_OPTIONAL_COMMA)


def read_object_items(path: Path, context: ReadContext) -> Iterator[tuple[int, list[str]]]:
    """Yields each item of a file that is one JSON object, or several in a row, as (line, [name, text of the value])."""
    with context.open_text(path) as file:
        cursor = _Cursor(file, path, context.options)
        while cursor.skip(_OBJECT_START):
            while not cursor.skip(_OBJECT_END):
                line = cursor.line
                name = json.loads(cursor.take_value())
                if not isinstance(name, str) or not cursor.skip(_COLON):
                    message = 'this is not JSON. A row looks like "a1": {"wav": "a1.wav", "words": "hello"}.'
                    raise cursor.make_error(message)
                yield line, [name, cursor.take_value()]
                cursor.skip(_OPTIONAL_COMMA)
        if cursor.next_character:
            raise cursor.make_error("more text follows the end of the JSON object.")


class _Cursor:
    """A position in a text file. Its buffer always holds the longest allowed row, or all that is left, ahead of it."""

    def __init__(self, file: IO[str], path: Path, options: ManifestOptions) -> None:
        self._file = file
        self._path = path
        self._options = options
        self._buffer = ""
        self._position = 0  # in the buffer
        self.line = 1  # in the file
        self._move_to(0)

    @property
    def next_character(self) -> str:
        """The character at the cursor, or "" at the end of the file."""
        return self._buffer[self._position : self._position + 1]

    def make_error(self, message: str) -> DataError:
        """Returns an error that points at the cursor's line."""
        return DataError(Fault(self._path, self.line, message))

    def skip(self, pattern: re.Pattern[str]) -> bool:
        """Moves past the pattern if it matches at the cursor. Returns whether it did."""
        match = pattern.match(self._buffer, self._position)
        if match is None:
            return False
        self._move_to(match.end())
        return True

    def take_value(self) -> str:
        """Returns the text of the JSON value that starts at the cursor, and moves past it."""
        try:
            _, end = _DECODER.raw_decode(self._buffer, self._position)
        except RecursionError:
            raise self.make_error("this is nested too deeply.") from None
        except ValueError as error:
            raise self._explain_decode_error(error) from None
        if end - self._position > MAX_LINE_CHARACTERS:
            raise self.make_error(_ROW_TOO_LONG)
        text = self._buffer[self._position : end]
        if not text.isascii() and INVALID_CHARACTER.search(text):
            raise self.make_error(self._options.wrong_encoding_message)
        self._move_to(end)
        return text

    def _explain_decode_error(self, error: ValueError) -> DataError:
        """Returns the error for a value that did not parse: it is either broken, or longer than the buffer."""
        # A number with too many digits raises a plain `ValueError`, which has neither attribute.
        error_position = getattr(error, "pos", self._position)
        cause = getattr(error, "msg", str(error))
        # For a string that does not end, `json` gives the position of its start.
        is_buffer_full = len(self._buffer) - self._position > MAX_LINE_CHARACTERS
        is_endless_string = is_buffer_full and cause.startswith("Unterminated")
        if is_endless_string or error_position - self._position > MAX_LINE_CHARACTERS:
            return self.make_error(_ROW_TOO_LONG)
        self._move_to(error_position)
        return self.make_error(f"this is not JSON ({cause.removesuffix(' at')}).")

    def _move_to(self, position: int) -> None:
        """Moves forward in the buffer, counts the lines that were passed, and refills the buffer if it runs low."""
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position
        if len(self._buffer) - position <= MAX_LINE_CHARACTERS:
            more_text = self._file.read(2 * MAX_LINE_CHARACTERS)
            if more_text:
                self._buffer = self._buffer[position:] + more_text
                self._position = 0
