"""Reads the rows of CSV and TSV files, which include Common Voice, Hugging Face's audiofolder and LJSpeech.

table_header.py finds a table's separator and columns. The hard part here is quotation marks. In CSV they quote a cell,
which may then hold separators and line breaks. But many corpora that separate cells with tabs or `|` write the marks as
plain text, and a stray one must never join two rows.
"""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from accel_asr.data.manifests import joining
from accel_asr.data.manifests.columns import map_columns, normalize_name
from accel_asr.data.manifests.fields import parse_row
from accel_asr.data.manifests.formats.table_header import (
    AUDIO_SUFFIX,
    Header,
    find_audio_location,
    find_header,
    make_column_names,
)
from accel_asr.data.manifests.reading import (
    MAX_LINE_CHARACTERS,
    NumberedLine,
    Origin,
    Part,
    ReadContext,
    Row,
    make_parts,
    weigh_by_length,
)
from accel_asr.data.utterance import Fault, ReadFlag, Utterance

logger = logging.getLogger(__name__)

_ROWS_TO_LOCATE_AUDIO = 20
_QUOTING_HINT = "A cell that starts with one ends with one, and any inside it are doubled."
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")  # such as 1,250
_WHOLE_FLOAT = re.compile(r"^(\d+)\.0$")  # such as 17.0
_PATH_SEPARATOR = re.compile(r"[/\\]")

# A row that is split into cells: the number of its first line, the cells, and whether quotation marks that might have
# been text were taken off them. It is a plain tuple because millions of them are pickled for worker processes.
_Record = tuple[int, list[str], bool]


@dataclass(frozen=True)
class _Table:
    """All that a worker process needs to know of a table to parse its rows."""

    origin: Origin
    header: Header
    columns: dict[str, str]  # The column of each field that the table has, such as {"source": "path"}.
    is_in_clips_folder: bool = False  # Common Voice names its audio without the folder, which is clips/.
    audio_suffix: str = ""  # The suffix to add, if the table names its audio without one.


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of a table, or None if the file is not one."""
    header = find_header(path, context)
    if header is None:
        return None
    origin = context.make_origin(path)
    if header.inferred_columns is not None:  # There is no header line. Act as if the job had named the columns.
        audio_column, text_column = header.inferred_columns
        origin = replace(origin, options=replace(origin.options, audio_column=audio_column, text_column=text_column))
    columns = map_columns(header.names, origin.options.chosen_columns).by_field
    logger.debug("%s has the separator %r and the columns %s", path, header.separator, columns)

    records = _read_records(path, header, context)
    first_records = list(itertools.islice(records, _ROWS_TO_LOCATE_AUDIO))
    table = _locate_audio(_Table(origin, header, columns), first_records, context)
    table_parts = make_parts(itertools.chain(first_records, records), partial(_parse_record, table), weigh_by_length)
    # Rows with a start and an end are the timed lines of long recordings, which are joined as subtitles are.
    has_cues = "offset" in columns and "end" in columns
    if has_cues and context.options.joining.which is not False:
        return joining.join_timed_rows(table_parts, context)
    return table_parts


def _locate_audio(table: _Table, first_records: list[_Record], context: ReadContext) -> _Table:
    """Looks on the disk for the first rows' audio. Returns the table with the folder and the suffix that find it."""
    root = table.origin.root
    if table.header.is_common_voice and context.exists(root / "clips"):
        return replace(table, is_in_clips_folder=True)
    audio_index = table.header.names.index(table.columns["source"])
    audio_names = [cells[audio_index].strip() for _, cells, _ in first_records if len(cells) > audio_index]
    location = find_audio_location(audio_names, root)
    if location is None:
        return table
    logger.debug("The audio of %s is at %s", table.origin.manifest, location)
    return replace(table, origin=replace(table.origin, root=location.root), audio_suffix=location.suffix)


def _read_records(path: Path, header: Header, context: ReadContext) -> Iterator[_Record]:
    """Splits the lines below the header into cells. A quoted cell may take several lines."""
    quotes_may_be_text = header.separator in "\t|" and not header.is_quoted
    record_lines: list[NumberedLine] = []  # The lines that `csv` has consumed for the current record.

    def feed_lines() -> Iterator[str]:
        for line in context.read_lines(path):
            number, text = line
            if number > header.line:
                record_lines.append(line)
                yield text.rstrip(" ") + "\n"  # A strict reader refuses spaces after a closing quotation mark.

    csv.field_size_limit(MAX_LINE_CHARACTERS)  # This sets the limit for the whole process.
    reader = csv.reader(feed_lines(), delimiter=header.separator, strict=True, skipinitialspace=True)
    while True:
        record_lines.clear()
        try:
            cells = next(reader)
            if len(record_lines) > 1 and _swallows_rows(cells, record_lines, header.separator):
                raise csv.Error("the cell runs on through other rows")
        except StopIteration:
            return
        except csv.Error as error:
            if quotes_may_be_text:  # They do not pair, so they are text, and each line is a row.
                for line in record_lines:
                    yield _split_single_line(line, header)
            else:
                first_number, _ = record_lines[0]
                message = f"the quotation marks do not pair ({error}). {_QUOTING_HINT}"
                context.add_fault(Fault(path, first_number, message))
            continue
        first_number, first_text = record_lines[0]
        if quotes_may_be_text and len(record_lines) == 1 and '"' in first_text:
            yield _split_single_line(record_lines[0], header)
        else:
            yield first_number, cells, False


def _swallows_rows(cells: list[str], lines: list[NumberedLine], separator: str) -> bool:
    """Returns whether a record of several lines is really several rows, caught between two stray quotation marks."""
    lines_with_audio = [text for _, text in lines if AUDIO_SUFFIX.search(text)]
    if not lines_with_audio:  # The table names its audio without a suffix, so only the separators can tell.
        return all(separator in text for _, text in lines)
    # Several of the lines name audio, and such a name lies inside the cell that spans them.
    return len(lines_with_audio) > 1 and any("\n" in cell and AUDIO_SUFFIX.search(cell) for cell in cells)


def _split_single_line(line: NumberedLine, header: Header) -> _Record:
    """Splits one line whose quotation marks may be either text or quoting, in the way that fits it better.

    For `a.wav|"Hello"`, the second literal cell keeps its marks, and the second unquoted cell is just Hello.
    """
    number, text = line
    literal_cells = text.split(header.separator)
    try:
        reader = csv.reader([text.rstrip(" ")], delimiter=header.separator, strict=True, skipinitialspace=True)
        unquoted_cells = next(reader)
    except csv.Error:
        return number, literal_cells, False
    only_literal_fits_header = len(unquoted_cells) < len(literal_cells) == len(header.names)
    if only_literal_fits_header:
        return number, literal_cells, False
    # In Common Voice, and in tables with no header such as LJSpeech's, quotation marks are normally text. But some
    # copies were saved by a program that quotes cells. A doubled mark, or a separator inside the marks, shows that.
    is_unquoted_corpus = header.is_common_voice or header.inferred_columns is not None
    if is_unquoted_corpus and '""' not in text and len(unquoted_cells) == len(literal_cells):
        return number, literal_cells, False
    were_quotes_removed = any(cell.startswith('"') for cell in literal_cells)
    return number, unquoted_cells, were_quotes_removed


def _parse_record(table: _Table, record: _Record) -> Iterable[Row]:
    """Returns a list that holds the record's utterance or its fault. It is empty for a record that is no row."""
    line, cells, were_quotes_removed = record
    cells = [cell.strip() for cell in cells]
    names = table.header.names
    manifest = table.origin.manifest
    if not any(cells):
        return []
    # Tables that were joined with `cat` repeat their header. The first test is only there because it is faster.
    if normalize_name(cells[0]) == normalize_name(names[0]) and make_column_names(cells) == names:
        return []
    if any(cells[len(names) :]):
        reference = "the header" if table.header.inferred_columns is None else "the first row"
        message = f"the row has {len(cells)} cells and {reference} {len(names)}. Quote a cell that holds the separator."
        return [Fault(manifest, line, message)]

    values = dict(zip(names, cells, strict=False))
    _normalize_cells(values, table)
    # An empty cell is kept only in a column that is read, so that it does not become an extra field.
    values = {name: value for name, value in values.items() if value or name in table.columns.values()}
    for field in ("target", "source") if table.origin.options.needs_text else ("source",):
        if table.columns[field] not in values:
            return [Fault(manifest, line, f'the row ends before the column "{table.columns[field]}".')]
    row = parse_row(values, table.origin, line)
    if were_quotes_removed and isinstance(row, Utterance):
        # Version 0.1.0 read such a row differently. A run that is resumed from that version reports it.
        row = replace(row, marks=row.marks | ReadFlag.REVISED.value)
    return [row]


def _normalize_cells(values: dict[str, str], table: _Table) -> None:
    """Rewrites a row's times, ids and audio path, in place, into the forms that `parse_row` expects."""
    columns = table.columns
    for field in ("offset", "end", "duration"):
        column = columns.get(field)
        # Many locales write 2.5 as 2,5. Only a number like 1,250 is ambiguous. It is left to be refused, unless the
        # table has the semicolons of such a locale.
        if column in values and (table.header.separator == ";" or not _THOUSANDS.fullmatch(values[column])):
            values[column] = values[column].replace(",", ".")
    for field in ("key", "speaker"):
        column = columns.get(field)
        if column in values:
            values[column] = _WHOLE_FLOAT.sub(r"\1", values[column])  # Data frames write the id 17 as 17.0.

    if table.is_in_clips_folder and values.get("path") and not _PATH_SEPARATOR.search(values["path"]):
        values["path"] = f"clips/{values['path']}"
    if table.audio_suffix and values.get(columns["source"]):
        audio_id = values[columns["source"]]
        values[columns["source"]] = audio_id + table.audio_suffix
        # A name without a suffix is the utterance's id, unless the rows are segments that share their recording.
        if "key" not in columns and "offset" not in columns:
            values["key"] = audio_id
