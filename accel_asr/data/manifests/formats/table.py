"""The rows of CSV and TSV files, which include Common Voice, audiofolder and LJSpeech."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from accel_asr.data.manifests import joining
from accel_asr.data.manifests.columns import layout_of, normalized_name
from accel_asr.data.manifests.fields import row_of
from accel_asr.data.manifests.formats.table_header import AUDIO_NAME, Header, Line, column_names, find_audio
from accel_asr.data.manifests.reading import MAX_LINE_CHARACTERS, Origin, Part, Reading, Row, by_characters, in_parts
from accel_asr.data.utterance import Fault, ReadFlag, Utterance

_ROWS_TO_FIND_AUDIO = 20
_UNPAIRED = "the quotation marks do not pair"
_QUOTING = "A cell that starts with one ends with one, and any inside it are doubled."
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_WHOLE_NUMBER = re.compile(r"^(\d+)\.0$")

Record = tuple[int, list[str], bool]  # the first line, the cells, and whether marks that may be text were taken off


@dataclass(frozen=True)
class _Table:
    origin: Origin
    header: Header
    fields: dict[str, str]  # the name of each one's column
    in_clips: bool = False  # Common Voice's audio
    suffix: str = ""  # that the audio's names lack


def read(path: Path, reading: Reading, header: Header) -> Iterator[Part]:
    origin = reading.origin(path)
    if header.chosen:
        options = replace(origin.options, audio_column=header.chosen.audio, text_column=header.chosen.text)
        origin = replace(origin, options=options)
    table = _Table(origin, header, layout_of(header.names, origin.options.columns).names)
    lines = itertools.dropwhile(lambda line: line[0] <= header.line, reading.lines(path))
    records = _records(lines, header, path, reading)
    first = list(itertools.islice(records, _ROWS_TO_FIND_AUDIO))
    if header.is_common_voice and reading.has(origin.root / "clips"):
        table = replace(table, in_clips=True)
    else:
        column = header.names.index(table.fields["source"])
        if place := find_audio([cells[column].strip() for _, cells, _ in first if len(cells) > column], origin.root):
            table = replace(table, origin=replace(origin, root=place.root), suffix=place.suffix)
    parts = in_parts(itertools.chain(first, records), partial(_rows, table), by_characters)
    has_cues = {"offset", "end"} <= table.fields.keys()
    return joining.joined(parts, reading) if has_cues and reading.options.joining.which is not False else parts


def _records(lines: Iterator[Line], header: Header, path: Path, reading: Reading) -> Iterator[Record]:
    """Beside tabs and `|`, many corpora write quotation marks as text. They are text wherever they do not pair."""
    marks_may_be_text = header.separator in "\t|" and not header.is_quoted
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line[1].rstrip(" ") + "\n"

    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader(texts(), delimiter=header.separator, strict=True, skipinitialspace=True)
    while True:
        taken.clear()
        try:
            cells = next(reader)
            if len(taken) > 1 and _swallows_rows(cells, taken, header.separator):
                raise csv.Error("the cell runs on through other rows")
        except StopIteration:
            return
        except csv.Error as error:
            if marks_may_be_text:
                yield from (_one_line(line, header) for line in taken)
            else:
                reading.add_fault(Fault(path, taken[0][0], f"{_UNPAIRED} ({error}). {_QUOTING}"))
            continue
        if marks_may_be_text and len(taken) == 1 and '"' in taken[0][1]:
            yield _one_line(taken[0], header)
        else:
            yield taken[0][0], cells, False


def _swallows_rows(cells: list[str], lines: list[Line], separator: str) -> bool:
    """Whether a cell of several lines is really some rows between two stray quotation marks."""
    with_audio = sum(AUDIO_NAME.search(text) is not None for _, text in lines)
    if with_audio:
        return with_audio > 1 and any("\n" in cell and AUDIO_NAME.search(cell) for cell in cells)
    return all(separator in text for _, text in lines)  # its audio has names without a suffix


def _one_line(line: Line, header: Header) -> Record:
    """For a table whose quotation marks may be text."""
    number, text = line
    plain = text.split(header.separator)
    try:
        cells = next(csv.reader([text.rstrip(" ")], delimiter=header.separator, strict=True, skipinitialspace=True))
    except csv.Error:
        return number, plain, False
    if len(cells) < len(plain) == len(header.names):
        return number, plain, False
    # Common Voice and LJSpeech do not quote, but some of their copies went through a program that doubles marks.
    if (header.is_common_voice or header.chosen) and '""' not in text and len(cells) == len(plain):
        return number, plain, False
    return number, cells, any(cell.startswith('"') for cell in plain)


def _rows(table: _Table, record: Record) -> Iterable[Row]:
    line, cells, was_unquoted = record
    cells = [cell.strip() for cell in cells]
    names, fields, manifest = table.header.names, table.fields, table.origin.manifest
    if not any(cells) or (normalized_name(cells[0]) == normalized_name(names[0]) and column_names(cells) == names):
        return []
    if any(cells[len(names) :]):
        first = "the first row" if table.header.chosen else "the header"
        message = f"the row has {len(cells)} cells and {first} {len(names)}. Quote a cell that holds the separator."
        return [Fault(manifest, line, message)]
    values = dict(zip(names, cells, strict=False))
    for name in (fields[field] for field in ("offset", "end", "duration") if fields.get(field) in values):
        # Many locales write 2,5. Only 1,250 could be either, and beside semicolons it is a fraction too.
        if table.header.separator == ";" or not _THOUSANDS.fullmatch(values[name]):
            values[name] = values[name].replace(",", ".")
    for name in (fields[field] for field in ("key", "speaker") if fields.get(field) in values):
        values[name] = _WHOLE_NUMBER.sub(r"\1", values[name])  # as a data frame writes a whole number
    if table.in_clips and values.get("path") and not re.search(r"[/\\]", values["path"]):
        values["path"] = f"clips/{values['path']}"
    if table.suffix and values.get(fields["source"]):
        values = _with_suffix(values, table)
    given = {name: value for name, value in values.items() if value or name in fields.values()}
    for field in ("target", "source"):
        if fields[field] not in given:
            return [Fault(manifest, line, f'the row ends before the column "{fields[field]}".')]
    row = row_of(given, table.origin, line)
    if was_unquoted and isinstance(row, Utterance):
        row = replace(row, marks=row.marks | ReadFlag.REVISED.value)
    return [row]


def _with_suffix(values: dict[str, str], table: _Table) -> dict[str, str]:
    """A name without a suffix is an utterance's id, so it also serves as the key."""
    column = table.fields["source"]
    is_the_key = table.fields.keys().isdisjoint(["key", "offset"])
    return {**values, column: values[column] + table.suffix} | ({"key": values[column]} if is_the_key else {})
