"""Finds the separator and the columns of a CSV or TSV manifest from its first lines, and where its audio is.

A table may have a title above its header. It may also have no header, as LJSpeech has none, and then its columns are
inferred from what they hold. A row of data must never be taken for a title or a header, since it would be lost.

A column is a name as the table spells it. A field is what the column means: "source" is the audio, and "target" is the
transcript.
"""

import csv
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from rapidfuzz import fuzz

from accel_asr.data.file_search import list_subfolders
from accel_asr.data.manifests.columns import ChosenColumns, map_columns
from accel_asr.data.manifests.missing_columns import format_missing_columns
from accel_asr.data.manifests.reading import NumberedLine, Origin, ReadContext
from accel_asr.data.manifests.tree import AUDIO_SUFFIXES
from accel_asr.data.utterance import DataError, Fault

# Finds the suffix of an audio file anywhere in some text.
AUDIO_SUFFIX = re.compile(rf"\.({'|'.join(suffix[1:] for suffix in AUDIO_SUFFIXES)})\b", re.IGNORECASE)

_LINES_TO_INSPECT = 30
_CHARACTERS_TO_INSPECT = 1000  # Only this much of each cell is used to infer the transcript's column.
_SEPARATORS = "\t|;,"  # They are tried in this order.
_SUFFIXES_TO_TRY = (".wav", ".flac", ".mp3")  # for a table that names its audio without one
# A cell, anywhere in a line, that starts with an audio file's name.
_AUDIO_CELL = re.compile(rf"(^|[{_SEPARATORS}]) ?\S{{1,300}}{AUDIO_SUFFIX.pattern}", re.IGNORECASE)
# A cell that is no transcript: one ASCII word with a digit in it, or the name of a file.
_ID_OR_FILE_NAME = re.compile(r"[!-~]*\d[!-~]*|\S+\.(txt|lab|json|npy|pt)|.*" + AUDIO_SUFFIX.pattern, re.IGNORECASE)
# A transcript is at least this similar, in percent, to its form with the numbers spelled out.
_MIN_SIMILARITY = 70


@dataclass(frozen=True)
class Header:
    """The layout of a table. One without a header line gets the column names column_1, column_2 and so on."""

    line: int  # The header's line number. With no header, it is that of the line above the first row, or 0.
    separator: str
    names: tuple[str, ...]  # of the columns
    is_quoted: bool = False  # The first cell is in quotation marks, which shows that the table uses them to quote.
    inferred_columns: ChosenColumns | None = None  # The audio's and the text's column, if there is no header line.

    @property
    def is_common_voice(self) -> bool:
        return "path" in self.names and "sentence" in self.names


@dataclass(frozen=True)
class AudioLocation:
    """What turns a table's audio cell into the path of a file: `root / (cell + suffix)`."""

    root: Path
    suffix: str = ""


class _AudioRow(NamedTuple):
    """The first line of a table that names an audio file."""

    line_index: int  # The line's index in the list of inspected lines.
    separator: str
    cell_count: int
    audio_index: int  # The index of the cell that names the audio.
    has_suffix: bool  # Whether that cell ends in an audio suffix. If not, it is an id, such as LJ001-0001.


def find_header(path: Path, context: ReadContext) -> Header | None:
    """Returns the table's layout, or None if the file is no table.

    The header is the first line that names both an audio column and a text column. Raises `DataError` for a table
    whose columns the job must name.
    """
    # The lines are read again for the rows, so their faults must not be recorded in `context` here.
    scratch_context = ReadContext(context.options)
    lines = list(itertools.islice(scratch_context.read_lines(path), _LINES_TO_INSPECT))
    origin = context.make_origin(path)

    # The separator of the last line that named an audio column but no text column, and the lines from there on.
    incomplete_header: tuple[str, list[NumberedLine]] | None = None
    for index, (number, text) in enumerate(lines):
        separators_and_cells = list(_split_by_each_separator(text))
        if separators_and_cells and _starts_with_audio(text, origin.root):
            break  # This is a row of data, so no header can follow.
        for separator, cells in separators_and_cells:
            header = Header(number, separator, make_column_names(cells), is_quoted=text.startswith('"'))
            columns = _map_fields(header, origin)
            if "source" in columns and ("target" in columns or not context.options.needs_text):
                _refuse_repeated_columns(header, path)
                return header
            if "source" in columns:
                incomplete_header = (separator, lines[index:])
        if _AUDIO_CELL.search(text) and any(separator in text for separator in _SEPARATORS):
            break  # This too is a row of data, with its audio in a later cell.

    if scratch_context.faults:
        raise DataError(scratch_context.faults[0])
    if incomplete_header is not None:
        separator, table_lines = incomplete_header
        raise _make_unknown_columns_error(table_lines, separator, origin)
    return _infer_header(lines, origin)


def make_column_names(cells: Iterable[str]) -> tuple[str, ...]:
    """Returns a header's cells in lower case, with "_" for spaces.

    Empty cells at the end are dropped. Any other empty cell is named for its place, as in column_2.
    """
    names = ["_".join(cell.lower().split()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(name or f"column_{number}" for number, name in enumerate(names, 1))


def find_audio_location(audio_names: list[str], root: Path) -> AudioLocation | None:
    """Returns where some of the named files are: in `root`, or in exactly one of its folders, such as wavs/."""
    has_suffixes = any(map(AUDIO_SUFFIX.search, audio_names))
    suffixes = ("",) if has_suffixes else ("", *_SUFFIXES_TO_TRY)
    for suffix in suffixes:
        if _holds_any(root, audio_names, suffix):
            return AudioLocation(root, suffix)
        # A folder and a link to it count as one.
        folders = {
            folder.resolve(): folder for folder in list_subfolders(root) if _holds_any(folder, audio_names, suffix)
        }
        if len(folders) == 1:
            (folder,) = folders.values()
            return AudioLocation(folder, suffix)
    return None


def _holds_any(folder: Path, names: list[str], suffix: str) -> bool:
    paths = (folder / (name.replace("\\", "/") + suffix) for name in names if name)
    return any(map(os.path.isfile, paths))  # `Path.is_file` raises on a name that is too long.


def _starts_with_audio(text: str, root: Path) -> bool:
    """Returns whether the line's first word has an audio suffix, or is the id of an audio file on the disk."""
    word = re.split(rf"[ {_SEPARATORS}]", text.strip(' "'), maxsplit=1)[0].rstrip('"')
    if word.lower().endswith(AUDIO_SUFFIXES):
        return True
    return _has_digit(word) and find_audio_location([word], root) is not None


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _split_by_each_separator(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each separator that splits the line into several cells, with those cells."""
    for separator in _SEPARATORS:
        cells = _split_cells(text, separator)
        if len(cells) > 1:
            yield separator, cells


def _split_cells(text: str, separator: str) -> list[str]:
    """Returns the stripped cells of one line, without empty ones at the end. Returns [] if `csv` cannot read it."""
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in _drop_empty_tail(cells)]


def _drop_empty_tail(cells: list[str]) -> list[str]:
    """Returns the cells without the blank ones at the end, which spreadsheets add."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]


def _map_fields(header: Header, origin: Origin) -> dict[str, str]:
    """Returns the column of each field that the header has. Raises `DataError` if its names are ambiguous."""
    try:
        return map_columns(header.names, header.inferred_columns or origin.options.chosen_columns).by_field
    except ValueError as error:
        raise DataError(Fault(origin.manifest, header.line, f"the column {error}")) from None


def _refuse_repeated_columns(header: Header, path: Path) -> None:
    for name, count in Counter(header.names).items():
        if count > 1:
            raise DataError(Fault(path, header.line, f'the column "{name}" is given twice.'))


def _make_unknown_columns_error(lines: list[NumberedLine], separator: str, origin: Origin) -> DataError:
    """Returns the error for a header that lacks a known audio or text column. `lines` start with that header."""
    header_number, header_text = lines[0]
    header_cells = _split_cells(header_text, separator)
    header = Header(header_number, separator, make_column_names(header_cells))
    # The message shows each name as the file spells it.
    spellings = {name: cell or name for name, cell in zip(header.names, header_cells, strict=True)}
    known_columns = {field: spellings[name] for field, name in _map_fields(header, origin).items()}

    rows = (_split_cells(text, separator) for _, text in lines[1:])
    first_cells = next((cells for cells in rows if cells), [])
    first_row = dict.fromkeys(spellings.values(), "")
    first_row.update(zip(spellings.values(), first_cells, strict=False))
    audio_names = [cell for cell in first_row.values() if AUDIO_SUFFIX.search(cell)]
    message = _format_missing_columns(first_row, known_columns, audio_names, origin)
    return DataError(Fault(origin.manifest, header.line, message))


def _format_missing_columns(
    first_row: Mapping[str, str], known_columns: Mapping[str, str], audio_names: list[str], origin: Origin
) -> str:
    """Returns a message that names the job keys to set. It omits `data.audio_root` if the reader finds the audio."""
    location = find_audio_location(audio_names, origin.root)
    if location is not None:
        origin = replace(origin, root=location.root)
    return format_missing_columns(first_row, known_columns, origin, "column")


def _infer_header(lines: list[NumberedLine], origin: Origin) -> Header | None:
    """Returns the layout of a table in which no line has known column names, or None if the file is no table.

    The first row that names an audio file shows where the data starts. If the line above the data has at least as many
    cells, it is a header with unknown names, and that raises `DataError`. Otherwise the table has no header.
    """
    audio_row = _find_first_audio_row(lines, origin.root)
    if audio_row is None:
        return None
    data_start = audio_row.line_index
    while data_start > 0 and _is_incomplete_row(lines[data_start - 1], audio_row, origin.root):
        data_start -= 1

    separator = audio_row.separator
    lines_above = [(number, text) for number, text in lines[:data_start] if _split_cells(text, separator)]
    if lines_above:
        _, text_above = lines_above[-1]
        if len(_split_cells(text_above, separator)) >= audio_row.cell_count:
            raise _make_unknown_columns_error([lines_above[-1], *lines[data_start:]], separator, origin)
    if origin.options.needs_header:
        return None
    return _infer_columns(lines, data_start, audio_row, origin)


def _find_first_audio_row(lines: list[NumberedLine], root: Path) -> _AudioRow | None:
    """Finds the first line with several cells, of which one has an audio suffix or the first is an audio file's id."""
    for line_index, (_, text) in enumerate(lines):
        for separator, cells in _split_by_each_separator(text):
            for cell_index, cell in enumerate(cells):
                if cell.lower().endswith(AUDIO_SUFFIXES):
                    return _AudioRow(line_index, separator, len(cells), cell_index, has_suffix=True)
            if find_audio_location(cells[:1], root) is not None:
                return _AudioRow(line_index, separator, len(cells), 0, has_suffix=False)
    return None


def _is_incomplete_row(line: NumberedLine, audio_row: _AudioRow, root: Path) -> bool:
    """Returns whether a line above `audio_row` is a row that lacks its text or its audio file, and so is no title."""
    _, text = line
    if not audio_row.has_suffix and audio_row.separator in text:
        first_cell = text.partition(audio_row.separator)[0]
        looks_like_id = " " not in first_cell.strip() and _has_digit(first_cell)
        if looks_like_id:
            return True
    return _starts_with_audio(text, root)


def _infer_columns(lines: list[NumberedLine], data_start: int, audio_row: _AudioRow, origin: Origin) -> Header:
    """Returns the layout of a table with no header, whose rows start at `lines[data_start]`.

    Raises `DataError` if the job names no text column and none can be inferred.
    """
    separator = audio_row.separator
    audio_index = audio_row.audio_index
    rows = []
    for _, text in lines[audio_row.line_index :]:
        # In LJSpeech, which has `|` between its cells, quotation marks are text and need not pair.
        is_literal = separator == "|" and not text.startswith('"')
        cells = text.split("|") if is_literal else _split_cells(text, separator)
        if any(cells):
            rows.append(_drop_empty_tail(cells))
    names = tuple(f"column_{index + 1}" for index in range(len(rows[0])))

    audio_column, text_column = origin.options.chosen_columns
    if text_column is None:
        text_index = _infer_text_index(rows, audio_index)
        text_column = None if text_index is None else names[text_index]
    first_number, first_text = lines[data_start]
    header = Header(
        line=first_number - 1,
        separator=separator,
        names=names,
        # A mark before a file name must be quoting. One before a transcript could be part of the text.
        is_quoted=audio_index == 0 and first_text.startswith('"'),
        inferred_columns=ChosenColumns(audio_column or names[audio_index], text_column),
    )
    known_columns = _map_fields(header, origin)
    if "source" in known_columns and "target" in known_columns:
        return header
    first_row = dict(zip(names, rows[0], strict=True))
    message = _format_missing_columns(first_row, known_columns, [rows[0][audio_index]], origin)
    raise DataError(Fault(origin.manifest, first_number, f"the table has no header, and {message}"))


def _infer_text_index(rows: list[list[str]], audio_index: int) -> int | None:
    """Returns which column holds the transcript, or None if that is not clear.

    With two columns, it is the one that is not the audio. LJSpeech has three: the audio, the transcript as it is
    written, and the transcript as it is spoken, with its numbers spelled out. The spoken one is read.
    """
    column_count = len(rows[0])
    if column_count == 2:
        other_index = 1 - audio_index
        return other_index if _holds_words(rows, other_index) else None
    if column_count == 3 and audio_index == 0 and _holds_words(rows, 2) and _hold_similar_text(rows, 1, 2):
        return 2
    return None


def _holds_words(rows: list[list[str]], index: int) -> bool:
    """Returns whether at least half of a column is words, and not the lengths, ids or files that lists often give."""
    cells = [row[index].strip()[:_CHARACTERS_TO_INSPECT] for row in rows if len(row) > index]
    word_cells = [cell for cell in cells if not _ID_OR_FILE_NAME.fullmatch(cell)]
    return len(word_cells) >= len(cells) / 2


def _hold_similar_text(rows: list[list[str]], earlier_index: int, later_index: int) -> bool:
    """Returns whether two columns hold nearly the same text in at least half of the rows that have both."""
    full_rows = [row for row in rows if len(row) > later_index]
    similar_count = 0
    for row in full_rows:
        earlier = row[earlier_index].lower()[:_CHARACTERS_TO_INSPECT]
        later = row[later_index].lower()[:_CHARACTERS_TO_INSPECT]
        if fuzz.ratio(earlier, later) >= _MIN_SIMILARITY:
            similar_count += 1
    return similar_count >= len(full_rows) / 2
