"""Joining the timed rows of a manifest, which must all be read first."""

from collections.abc import Iterable, Iterator
from functools import partial

from accel_asr.data.manifests import cues
from accel_asr.data.manifests.reading import RECORDING_ROWS, Part, Reading, Row, in_parts
from accel_asr.data.utterance import Utterance


def joined(parts: Iterable[Part], reading: Reading) -> Iterator[Part]:
    reading.note_cues()
    groups = cues.by_recording(row for part in parts for row in part.rows())
    return in_parts(groups, partial(_rows, reading.options.joining), _weight)


def _weight(group: list[Utterance] | Row) -> int:
    return RECORDING_ROWS if isinstance(group, list) else 1


def _rows(joining: cues.Joining, group: list[Utterance] | Row) -> Iterable[Row]:
    return cues.joined(group, joining) if isinstance(group, list) else [group]
