"""CSV and TSV with a header, which includes Common Voice and audiofolder."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accel_asr.data.formats import joining
from accel_asr.data.formats.fields import layout_of, row_of, squashed
from accel_asr.data.formats.reading import MAX_LINE_CHARACTERS, Origin, Part, Reading, Row, by_characters, in_parts
from accel_asr.data.formats.tree import AUDIO_SUFFIXES
from accel_asr.data.manifest import DataError, Fault
from accel_asr.errors import listed

_HEADER_LINES = 30
_ROW_LINES = 500  # where quotation marks may be text
_SEPARATORS = "\t,;|"
_UNPAIRED = "the quotation marks do not pair"
_QUOTING = "A cell that starts with one ends with one, and any inside it are doubled."
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_AUDIO_NAME = re.compile(rf"\.({'|'.join(suffix[1:] for suffix in AUDIO_SUFFIXES)})\b", re.IGNORECASE)
_AUDIO_CELL = re.compile(rf"(^|[{_SEPARATORS}]) ?\S{{1,300}}{_AUDIO_NAME.pattern}", re.IGNORECASE)

Line = tuple[int, str]


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: tuple[str, ...]
    is_quoted: bool

    @property
    def is_common_voice(self) -> bool:
        return {"path", "sentence"} <= set(self.names)


def _names(cells: Iterable[str]) -> tuple[str, ...]:
    names = ["_".join(cell.lower().split()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(name or f"column_{number}" for number, name in enumerate(names, 1))


def find_header(path: Path, reading: Reading) -> Header | None:
    """The first line that names an audio column and a text column. What stands above it is a title."""
    wanted, almost = reading.options.text_column, None
    for number, line in itertools.islice(Reading(reading.options).lines(path), _HEADER_LINES):
        for separator in _SEPARATORS:
            names: tuple[str, ...] = ()
            with contextlib.suppress(csv.Error):
                names = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            try:
                found = layout_of(names, wanted).names
            except ValueError as error:
                raise DataError(Fault(path, number, f"the column {error}")) from None
            if {"source", "target"} <= found.keys():
                if twice := [name for name, count in Counter(names).items() if count > 1]:
                    raise DataError(Fault(path, number, f'the column "{twice[0]}" is given twice.'))
                return Header(number, separator, names, line.startswith('"'))
            if "source" in found and len(names) > 1:
                what = f'there is no column "{wanted}"' if wanted else "no column is known as the transcript's"
                way_out = f"Name it with data.text_column. The columns are {listed(names, 15)}."
                almost = Fault(path, number, f"{what}. {way_out}")
        if _AUDIO_CELL.search(line) and any(separator in line for separator in _SEPARATORS):
            break  # a row of data, which must not pass for a title
    if almost:
        raise DataError(almost)
    return None


def read(path: Path, reading: Reading, header: Header) -> Iterator[Part]:
    origin = reading.origin(path)
    lines = itertools.dropwhile(lambda line: line[0] <= header.line, reading.lines(path))
    records = _records(lines, header, path, reading)
    if header.separator in "\t|" and not header.is_quoted:
        records = _line_records(lines, header)
    in_clips = header.is_common_voice and reading.has(origin.root / "clips")
    parts = in_parts(records, partial(_rows, origin, header, in_clips), by_characters)
    has_cues = {"offset", "end"} <= layout_of(header.names, reading.options.text_column).names.keys()
    return joining.joined(parts, reading) if has_cues and reading.options.joining.which is not False else parts


def _line_records(lines: Iterator[Line], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Common Voice and its like write quotation marks as text. A spreadsheet adds its own only where it needs them."""
    separator, width = header.separator, len(header.names)
    needs_them = f'"\n{separator}' + ("" if header.is_common_voice else ",;")
    cell = re.compile(rf"(?:^|\{separator})({_QUOTED.pattern}(?=\{separator}|\Z)|[^\{separator}]*)")
    following = next(lines, None)
    while following:
        (number, line), following = following, next(lines, None)
        cells = line.split(separator)
        if '"' in line:
            # A line that ends inside quotation marks goes on in the next, unless both are rows by themselves.
            while following and following[0] - number < _ROW_LINES and any(map(_is_open, cell.findall(line))):
                ends_early = len(cells) < width and _is_open(cells[-1])
                if not ends_early and _is_another_row(following[1], line, separator):
                    break
                line, following = f"{line}\n{following[1]}", next(lines, None)
                cells = line.split(separator)
            cells = cell.findall(line) if len(cells) > width else cells
            for place, text in enumerate(cells):
                if _QUOTED.fullmatch(text) and any(mark in text[1:-1] for mark in needs_them):
                    cells[place] = text[1:-1].replace('""', '"')
        yield number, cells


def _is_open(cell: str) -> bool:
    return cell.startswith('"') and cell.count('"') % 2 == 1


def _is_another_row(following: str, line: str, separator: str) -> bool:
    """As opposed to more of the cell that is open in `line`."""
    return separator in following and bool(_AUDIO_NAME.search(following) or not _AUDIO_NAME.search(line))


def _records(lines: Iterator[Line], header: Header, path: Path, reading: Reading) -> Iterator[tuple[int, list[str]]]:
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
            yield taken[0][0], cells
        except StopIteration:
            return
        except csv.Error as error:
            reading.add_fault(Fault(path, taken[0][0], f"{_UNPAIRED} ({error}). {_QUOTING}"))


def _rows(origin: Origin, header: Header, in_clips: bool, record: tuple[int, list[str]]) -> Iterable[Row]:
    line, cells = record[0], [cell.strip() for cell in record[1]]
    names = header.names
    if not any(cells) or (squashed(cells[0]) == squashed(names[0]) and _names(cells) == names):
        return []
    if any(cells[len(names) :]):
        message = f"the row has {len(cells)} cells and the header {len(names)}. Quote a cell that holds the separator."
        return [Fault(origin.manifest, line, message)]
    if any("\n" in cell and _AUDIO_NAME.search(cell.partition("\n")[2]) for cell in cells):
        return [Fault(origin.manifest, line, f"{_UNPAIRED} (the cell runs on through other rows). {_QUOTING}")]
    values = dict(zip(names, cells, strict=False))
    fields = layout_of(names, origin.options.text_column).names
    for name in (fields[field] for field in ("offset", "end", "duration") if field in fields):
        # Many locales write 2,5. Only 1,250 could be either, and beside semicolons it is a fraction too.
        if name in values and (header.separator == ";" or not re.fullmatch(r"[1-9]\d{0,2},\d{3}", values[name])):
            values[name] = values[name].replace(",", ".")
    for name in (fields[field] for field in ("key", "speaker") if fields.get(field) in values):
        values[name] = re.sub(r"^(\d+)\.0$", r"\1", values[name])  # as a data frame writes a whole number
    if in_clips and values.get("path") and not re.search(r"[/\\]", values["path"]):
        values["path"] = f"clips/{values['path']}"
    given = {name: value for name, value in values.items() if value or name in fields.values()}
    if fields["target"] not in given:
        return [Fault(origin.manifest, line, f'the row ends before the column "{fields["target"]}".')]
    return [row_of(given, origin, line)]
