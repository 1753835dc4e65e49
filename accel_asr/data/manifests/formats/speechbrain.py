"""Reads SpeechBrain's manifests: one JSON object that holds each row under its id.

An example is {"a1": {"wav": "{data_root}/a1.wav", "length": 2.5, "words": "hello"}, "a2": {...}}.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests.columns import map_columns
from accel_asr.data.manifests.fields import parse_row
from accel_asr.data.manifests.formats import json_stream, jsonl
from accel_asr.data.manifests.reading import Origin, Part, ReadContext, Row, make_parts, weigh_by_length
from accel_asr.data.utterance import DataError, Fault, Utterance

_OBJECT_OF_OBJECTS = re.compile(r'\{\s*"[^"]*"\s*:\s*\{')
_ITEMS_TO_INSPECT = 10
_MAX_SAMPLE_INDEX = 2**53  # A float cannot hold every integer beyond this.


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of a SpeechBrain manifest, or None if the file is not one."""
    if not _has_rows_by_id(path, context):
        return None
    origin = context.make_origin(path, is_json=True)
    return make_parts(json_stream.read_object_items(path, context), partial(_parse_item, origin), weigh_by_length)


def _has_rows_by_id(path: Path, context: ReadContext) -> bool:
    """Returns whether the file's first object holds rows by their ids, and is not itself a row of JSON Lines.

    Such a row may start with an inner object too, as in {"audio": {"path": "a.wav"}, "text": "hello"}. But then one
    of its names means the audio, or some of its values are no objects.
    """
    start = context.read_start(path)
    if not _OBJECT_OF_OBJECTS.match(start):
        return False
    try:
        # A new context keeps this trial reading from recording anything in the real one.
        all_items = json_stream.read_object_items(path, ReadContext(context.options))
        items = [item for _, item in itertools.islice(all_items, _ITEMS_TO_INSPECT)]
        column_map = map_columns(tuple(name for name, _ in items), context.options.chosen_columns)
    except DataError:
        # The JSON is broken, and either reader will report its line. A line break right after the first brace shows
        # that the file is indented, and so is not JSON Lines.
        return "\n" in start[:3]  # the brace, at most one other character, and the line break
    except ValueError:  # The names clash as columns, so they are a row's.
        return False
    return "source" not in column_map.by_field and all(text.startswith("{") for _, text in items)


def _parse_item(origin: Origin, item: tuple[int, list[str]]) -> Iterable[Row]:
    """Returns a list that holds the utterance, or the fault, that one item of the object gives."""
    line, (key, text) = item
    try:
        values = {"key": key, **jsonl.parse_object(text)}
    except ValueError as error:
        return [Fault(origin.manifest, line, str(error))]
    # Only a float "length" is taken for seconds. A whole number may count samples or words.
    if "duration" not in values and type(values.get("length")) is float:
        values["duration"] = values.pop("length")
    for column, value in values.items():
        # A segment is written as {"file": "a.wav", "start": 8000, "stop": 24000}.
        if isinstance(value, dict) and "file" in value and ("start" in value or "stop" in value):
            whole_file = {name: inner for name, inner in value.items() if name not in ("start", "stop")}
            row = parse_row({**values, column: whole_file}, origin, line)
            return [_cut_segment(row, value) if isinstance(row, Utterance) else row]
    return [parse_row(values, origin, line)]


def _cut_segment(utterance: Utterance, segment: dict[str, Any]) -> Row:
    """Gives the utterance the segment's times. They count samples, so this opens the audio for its sample rate."""
    start = segment.get("start", 0)
    stop = segment.get("stop", start)
    if type(start) is not int or type(stop) is not int or not 0 <= start <= stop < _MAX_SAMPLE_INDEX:
        return utterance.fault('should have a "start" and a later "stop", as whole numbers of samples.')
    try:
        rate = audio_io.measure(utterance).rate
    except audio_io.AudioError:
        return utterance  # Indexing reports its audio, and tries it again in later runs.
    # Where the start and the stop are the same, SpeechBrain reads to the end of the file.
    duration = None if start == stop else (stop - start) / rate
    return replace(utterance, offset=start / rate, duration=duration)
