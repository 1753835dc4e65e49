"""Finding a table's header, or what its columns are where it has none."""

import csv
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rapidfuzz import fuzz

from accel_asr.data.manifests.columns import Chosen, layout_of
from accel_asr.data.manifests.missing_columns import needed_keys
from accel_asr.data.manifests.reading import Reading
from accel_asr.data.manifests.tree import AUDIO_SUFFIXES
from accel_asr.data.utterance import DataError, Fault, folders_in

AUDIO_NAME = re.compile(rf"\.({'|'.join(suffix[1:] for suffix in AUDIO_SUFFIXES)})\b", re.IGNORECASE)

_HEADER_LINES = 30
_SEPARATORS = "\t|;,"
_USUAL_SUFFIXES = (".wav", ".flac", ".mp3")  # tried on names that have none
_AUDIO_CELL = re.compile(rf"(^|[{_SEPARATORS}]) ?\S{{1,300}}{AUDIO_NAME.pattern}", re.IGNORECASE)
_NO_WORDS = re.compile(
    r"[!-~]*\d[!-~]*|\S+\.(txt|lab|json|npy|pt)|.*" + AUDIO_NAME.pattern, re.IGNORECASE
)  # an id or a file
_SAME_SENTENCE = 70  # the similarity, in percent, of a transcript and its form with the numbers spelled out

Line = tuple[int, str]


@dataclass(frozen=True)
class Header:
    line: int  # the rows start below it
    separator: str
    names: tuple[str, ...]
    is_quoted: bool = False
    chosen: Chosen | None = None  # for a table without a header, whose columns are named column_1 and so on

    @property
    def is_common_voice(self) -> bool:
        return {"path", "sentence"} <= set(self.names)


@dataclass(frozen=True)
class AudioPlace:
    root: Path
    suffix: str = ""  # that the table leaves off


def column_names(cells: Iterable[str]) -> tuple[str, ...]:
    names = ["_".join(cell.lower().split()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(name or f"column_{number}" for number, name in enumerate(names, 1))


def find_audio(names: list[str], root: Path) -> AudioPlace | None:
    """Where a table's first files are: at the root, or in exactly one of its folders, as `wavs/` is in LJSpeech."""
    has_suffixes = any(map(AUDIO_NAME.search, names))
    for suffix in ("",) if has_suffixes else ("", *_USUAL_SUFFIXES):
        if _holds(root, names, suffix):
            return AudioPlace(root, suffix)
        holders = {folder.resolve(): folder for folder in folders_in(root) if _holds(folder, names, suffix)}
        if len(holders) == 1:
            return AudioPlace(holders.popitem()[1], suffix)
    return None


def _holds(folder: Path, names: list[str], suffix: str) -> bool:
    paths = (folder / (name.replace("\\", "/") + suffix) for name in names if name)
    return any(map(os.path.isfile, paths))  # pathlib's raises on a name that is too long


def find_header(path: Path, reading: Reading) -> Header | None:
    """The first line that names an audio column and a text column. What stands above it is a title.

    None if the file is no table. Raises `DataError` for a table whose columns the job must name.
    """
    look = Reading(reading.options)
    lines = list(itertools.islice(look.lines(path), _HEADER_LINES))
    half_known = None
    for index, (number, line) in enumerate(lines):
        if any(_splits(line)) and _starts_with_audio(line, reading.origin(path).root):
            break
        for separator, cells in _splits(line):
            header = Header(number, separator, column_names(cells), line.startswith('"'))
            fields = _known_fields(path, header, reading).keys()
            if {"source", "target"} <= fields:
                if twice := [name for name, count in Counter(header.names).items() if count > 1]:
                    raise DataError(Fault(path, number, f'the column "{twice[0]}" is given twice.'))
                return header
            if "source" in fields:
                half_known = (separator, lines[index:])
        if _AUDIO_CELL.search(line) and any(separator in line for separator in _SEPARATORS):
            break  # a row of data, which must not pass for a title
    if look.faults:
        raise DataError(look.faults[0])
    if half_known:
        raise _unknown_columns(path, reading, *half_known)
    return _without_known_names(path, reading, lines)


def _starts_with_audio(line: str, root: Path) -> bool:
    """Whether its first word names an audio file, by its suffix or as an id."""
    word = re.split(rf"[ {_SEPARATORS}]", line.strip(' "'), maxsplit=1)[0].rstrip('"')
    is_id = any(map(str.isdigit, word)) and find_audio([word], root) is not None
    return is_id or word.lower().endswith(AUDIO_SUFFIXES)


def _splits(line: str) -> Iterator[tuple[str, list[str]]]:
    """The line's cells, for each separator that it holds."""
    for separator in _SEPARATORS:
        if len(cells := _cells(line, separator)) > 1:
            yield separator, cells


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells[: len(column_names(cells))]]


def _known_fields(path: Path, header: Header, reading: Reading) -> dict[str, str]:
    try:
        return layout_of(header.names, header.chosen or reading.options.columns).names
    except ValueError as error:
        raise DataError(Fault(path, header.line, f"the column {error}")) from None


def _unknown_columns(path: Path, reading: Reading, separator: str, lines: list[Line]) -> DataError:
    """`lines` start at the header."""
    spelled = _cells(lines[0][1], separator)
    header = Header(lines[0][0], separator, column_names(spelled))
    shown = {name: cell or name for name, cell in zip(header.names, spelled, strict=True)}
    found = {field: shown[name] for field, name in _known_fields(path, header, reading).items()}
    rows = [cells for _, line in lines[1:] if (cells := _cells(line, separator))]
    first_row = dict(zip(shown.values(), itertools.chain(*rows[:1], itertools.repeat("")), strict=False))
    origin = reading.origin(path)
    if place := find_audio([cell for cell in first_row.values() if AUDIO_NAME.search(cell)], origin.root):
        origin = replace(origin, root=place.root)
    return DataError(Fault(path, header.line, needed_keys(first_row, found, origin, "column")))


def _without_known_names(path: Path, reading: Reading, lines: list[Line]) -> Header | None:
    """The first row with an audio file tells whether the line above it is a header."""
    root = reading.origin(path).root
    for index, (_, line) in enumerate(lines):
        for separator, cells in _splits(line):
            audio = [place for place, cell in enumerate(cells) if cell.lower().endswith(AUDIO_SUFFIXES)]
            if not audio and not find_audio(cells[:1], root):
                continue
            first = index
            while first and _is_like_a_row(lines[first - 1][1], separator, root, has_suffix=bool(audio)):
                first -= 1
            above = [line for line in lines[:first] if _cells(line[1], separator)]
            if above and len(_cells(above[-1][1], separator)) >= len(cells):
                raise _unknown_columns(path, reading, separator, [above[-1], *lines[first:]])
            if reading.options.needs_header:
                return None
            return _no_header(path, reading, separator, lines[first:], index - first, audio[0] if audio else 0)
    return None


def _is_like_a_row(line: str, separator: str, root: Path, has_suffix: bool) -> bool:
    """For a line above the first whole row. It may lack its text or its audio, and must not pass for a title."""
    first_cell, found, _ = line.partition(separator)
    is_id = not has_suffix and bool(found) and " " not in first_cell.strip() and any(map(str.isdigit, first_cell))
    return is_id or _starts_with_audio(line, root)


def _no_header(path: Path, reading: Reading, separator: str, lines: list[Line], whole: int, audio: int) -> Header:
    """Two columns are the audio and its transcript. LJSpeech's third is the transcript as it is spoken.

    `whole` is the first of the lines that has all its cells, and `audio` the column of the files.
    """
    # LJSpeech's quotation marks are text, and need not pair.
    rows = [_cells(line, separator) if separator != "|" or line[0] == '"' else line.split("|") for _, line in lines]
    rows = [row[: len(column_names(row))] for row in rows[whole:] if any(row)]
    names = tuple(f"column_{number + 1}" for number in range(len(rows[0])))
    chosen_audio, chosen_text = reading.options.columns
    if chosen_text is None and len(names) == 2 and _holds_words(rows, 1 - audio):
        chosen_text = names[1 - audio]
    elif chosen_text is None and len(names) == 3 and audio == 0 and _holds_words(rows, 2) and _repeats_its_text(rows):
        chosen_text = names[2]
    is_quoted = audio == 0 and lines[0][1].startswith('"')
    header = Header(lines[0][0] - 1, separator, names, is_quoted, Chosen(chosen_audio or names[audio], chosen_text))
    found = _known_fields(path, header, reading)
    if {"source", "target"} <= found.keys():
        return header
    origin = reading.origin(path)
    if place := find_audio([rows[0][audio]], origin.root):
        origin = replace(origin, root=place.root)
    keys = needed_keys(dict(zip(names, rows[0], strict=True)), found, origin, "column")
    raise DataError(Fault(path, lines[0][0], f"the table has no header, and {keys}"))


def _holds_words(rows: list[list[str]], column: int) -> bool:
    """As opposed to lengths, labels, ids or other files, which such lists often give."""
    cells = [row[column].strip()[:1000] for row in rows if len(row) > column]
    return 2 * sum(_NO_WORDS.fullmatch(cell) is None for cell in cells) >= len(cells)


def _repeats_its_text(rows: list[list[str]]) -> bool:
    alike = [fuzz.ratio(row[1].lower()[:1000], row[2].lower()[:1000]) >= _SAME_SENTENCE for row in rows if len(row) > 2]
    return 2 * sum(alike) >= len(alike)
