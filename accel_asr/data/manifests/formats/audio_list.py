"""Reads a list with one audio file on each line, as `find` writes it, or as a spreadsheet saves a single column.

It has no transcripts, so only `label` takes it. A header or a title above the first file is skipped.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from accel_asr.data.file_search import path_exists
from accel_asr.data.manifests.fields import parse_row
from accel_asr.data.manifests.formats.table_header import find_audio_location
from accel_asr.data.manifests.reading import NumberedLine, Origin, Part, ReadContext, Row, make_parts
from accel_asr.data.manifests.tree import AUDIO_SUFFIXES
from accel_asr.data.utterance import LABEL_HINT, DataError, Fault

_LINES_TO_INSPECT = 5
_SEPARATORS = "\t|;,"


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of a list of audio files, or None if the file is not one."""
    origin = context.make_origin(path)
    first_lines = itertools.islice(ReadContext(context.options).read_lines(path), _LINES_TO_INSPECT)
    names = [(number, _read_cell(text)) for number, text in first_lines]
    audio_lines = [(number, name) for number, name in names if name.lower().endswith(AUDIO_SUFFIXES)]
    if not audio_lines:
        return None
    first_number, _ = audio_lines[0]
    # A line with a separator belongs to a table, unless the separator is a part of a file's name.
    for _, name in names:
        if any(separator in name for separator in _SEPARATORS) and not path_exists(origin.root / name):
            return None
    # Likewise, a space may set a key or a transcript apart from the file.
    if all(" " in name and not path_exists(origin.root / name) for _, name in audio_lines):
        return None
    if context.options.needs_text:
        raise DataError(Fault(path, first_number, f"this lists audio files, but no transcripts. {LABEL_HINT}"))
    location = find_audio_location([name for _, name in audio_lines], origin.root)
    origin = replace(origin, root=location.root if location else origin.root)
    lines = (line for line in context.read_lines(path) if line[0] >= first_number)
    return make_parts(lines, partial(_parse_line, origin))


def _read_cell(line: str) -> str:
    return line.rstrip(f" {_SEPARATORS}").strip().strip('"')


def _parse_line(origin: Origin, line: NumberedLine) -> Iterable[Row]:
    number, text = line
    name = _read_cell(text)
    return [parse_row({"source": name}, origin, number)] if name else []
