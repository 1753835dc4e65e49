"""One JSON object that holds each row under its id, as SpeechBrain writes it."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests.columns import layout_of
from accel_asr.data.manifests.fields import row_of
from accel_asr.data.manifests.formats import json_stream as json_values
from accel_asr.data.manifests.formats import jsonl
from accel_asr.data.manifests.reading import Origin, Part, Reading, Row, by_characters, in_parts
from accel_asr.data.utterance import DataError, Fault, Utterance

_START = re.compile(r'\{\s*"[^"]*"\s*:\s*\{')


def is_keyed(path: Path, reading: Reading) -> bool:
    """A plain row may start with an object too, but that is its audio, or its other values are no objects."""
    if not _START.match(reading.start(path)):
        return False
    try:
        items = list(itertools.islice(json_values.object_items(path, Reading(reading.options)), 10))
        is_a_row = "source" in layout_of(tuple(name for _, name, _ in items), reading.options.columns).names
    except DataError:
        return "\n" in reading.start(path)[:3]  # each reader names the line, but only this one goes by its object
    except ValueError:
        return False
    return not is_a_row and all(text.startswith("{") for *_, text in items)


def read(path: Path, reading: Reading) -> Iterator[Part]:
    entries = ((line, [name, text]) for line, name, text in json_values.object_items(path, reading))
    return in_parts(entries, partial(_rows, reading.origin(path, True)), by_characters)


def _rows(origin: Origin, entry: tuple[int, list[str]]) -> Iterable[Row]:
    line, (name, text) = entry
    try:
        values = {"key": name, **jsonl.parse(text)}
    except ValueError as error:
        return [Fault(origin.manifest, line, str(error))]
    if "duration" not in values and type(values.get("length")) is float:
        values["duration"] = values.pop("length")
    for field, value in values.items():
        if isinstance(value, dict) and "file" in value and value.keys() & {"start", "stop"}:
            whole = {name: inner for name, inner in value.items() if name not in ("start", "stop")}
            return [_part_of_a_file(row_of({**values, field: whole}, origin, line), value)]
    return [row_of(values, origin, line)]


def _part_of_a_file(row: Row, part: dict[str, Any]) -> Row:
    """SpeechBrain counts samples, and reads to the end where the start and the stop are the same."""
    if not isinstance(row, Utterance):
        return row
    start = part.get("start", 0)
    stop = part.get("stop", start)
    if type(start) is not int or type(stop) is not int or not 0 <= start <= stop < 2**53:
        return row.fault('should have a "start" and a later "stop", as whole numbers of samples.')
    try:
        rate = audio_io.measure(row).rate
    except audio_io.AudioError:
        return row  # indexing names it, and tries it again later
    return replace(row, offset=start / rate, duration=(stop - start) / rate or None)
