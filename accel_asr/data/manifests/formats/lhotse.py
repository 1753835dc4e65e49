"""Lhotse's cuts, and its supervisions with their recordings. Each supervision is an utterance."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from accel_asr.data.audio.audio_io import TOLERANCE_SECONDS
from accel_asr.data.manifests.columns import layout_of
from accel_asr.data.manifests.fields import row_of
from accel_asr.data.manifests.formats import jsonl
from accel_asr.data.manifests.reading import Origin, Part, Reading, Row, by_characters, in_parts
from accel_asr.data.utterance import NO_AUDIO, NO_TEXT, DataError, Fault

_UNSUPPORTED = "with audio that only Lhotse can make"
_CUT_OFF = "with a supervision that reaches outside its audio"
_READ = ("id", "recording_id", "start", "duration", "channel", "text", "language", "speaker")

_WRONG_SHAPE = (KeyError, TypeError, AttributeError, IndexError, OverflowError)

Json = dict[str, Any]
Entry = tuple[int, str, tuple[int, ...]]  # a cut's line and text, and which of its supervisions an earlier cut had


class _Unsupported(Exception):
    pass


def kind_of(values: Json) -> str | None:
    if "supervisions" in values or "tracks" in values:
        return "cuts"
    if {"sources", "sampling_rate"} <= values.keys():
        return "recordings"
    if {"recording_id", "start", "duration"} <= values.keys() and "source" not in _fields(values):
        return "supervisions"
    return None


def _fields(values: Json) -> dict[str, str]:
    return layout_of(tuple(values)).names


def read(path: Path, reading: Reading, kind: str) -> Iterator[Part]:
    if kind == "cuts":
        cuts = _with_repeats(jsonl.entries(path, reading), reading.origin(path).root, reading.supervisions)
        return in_parts(cuts, partial(_guarded, reading.origin(path, True)), by_characters)
    other = "supervisions" if kind == "recordings" else "recordings"
    sibling = path.with_name(path.name.replace(kind, other))
    if sibling == path or not reading.has(sibling):
        raise DataError(
            Fault(
                path,
                0,
                f"these are Lhotse's {kind}, without their {other}. Give the cuts, or put both files side by side, "
                'with names that differ only in "recordings" and "supervisions".',
            )
        )
    recordings, supervisions = (path, sibling) if kind == "recordings" else (sibling, path)
    cuts = _joined(supervisions, recordings, reading)
    return in_parts(cuts, partial(_guarded, reading.origin(supervisions, True)), by_characters)


def _with_repeats(entries: Iterable[tuple[int, str]], root: Path, seen: set[int]) -> Iterator[Entry]:
    """Each cut that touches a supervision lists it whole, so windows of a recording repeat those on their borders."""
    for line, text in entries:
        repeats = []
        with contextlib.suppress(ValueError, RecursionError, _Unsupported, *_WRONG_SHAPE):  # the row's reader says so
            cut = _speech_track(json.loads(text))
            _refuse_transforms(cut["recording"])
            recording = root, cut["recording"]["sources"][0]["source"]
            for number, said in enumerate(cut["supervisions"]):
                channel = str(cut.get("channel"))
                identity = hash((said["id"], recording, channel, round(cut["start"] + said["start"], 3), said["text"]))
                if identity in seen:
                    repeats.append(number)
                seen.add(identity)
        yield line, text, tuple(repeats)


def _objects(path: Path, reading: Reading) -> Iterator[tuple[int, str, Json]]:
    for line, text in jsonl.entries(path, reading):
        try:
            yield line, text, jsonl.parse(text)
        except ValueError as error:
            reading.add_fault(Fault(path, line, str(error)))


def _joined(supervisions: Path, recordings: Path, reading: Reading) -> Iterator[Entry]:
    """Each supervision as a cut of its whole recording."""
    known = {str(values.get("id")): text for _, text, values in _objects(recordings, reading)}
    for line, text, values in _objects(supervisions, reading):
        if (name := str(values.get("recording_id"))) in known:
            yield line, f'{{"start": 0, "supervisions": [{text}], "recording": {known[name]}}}', ()
        else:
            reading.faults.append(
                Fault(supervisions, line, f'the recording "{name}" is not in {recordings}.', NO_AUDIO)
            )


def _guarded(origin: Origin, entry: Entry) -> Iterable[Row]:
    line, text, repeats = entry
    try:
        return list(_rows(_speech_track(jsonl.parse(text)), repeats, origin, line))
    except _Unsupported as error:
        hint = "Write its audio out with CutSet.save_audios."
        return [Fault(origin.manifest, line, f"the cut {error}. {hint}", _UNSUPPORTED)]
    except ValueError as error:
        return [Fault(origin.manifest, line, str(error))]
    except _WRONG_SHAPE as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        return [Fault(origin.manifest, line, f"this is not a Lhotse cut: {why}.")]


def _speech_track(cut: Json) -> Json:
    """The cut itself or, for one that is only padded, the cut inside."""
    _refuse_transforms(cut)
    if "tracks" not in cut:
        return cut
    speech = [
        track["cut"] for track in cut["tracks"] if "PaddingCut" not in (track.get("type"), track["cut"].get("type"))
    ]
    if len(speech) != 1:
        raise _Unsupported(f"mixes {len(speech)} tracks")
    return _speech_track(speech[0])


def _refuse_transforms(owner: Json) -> None:
    """After one such as Speed, the times are no longer the file's."""
    if effects := [transform["name"] for transform in owner.get("transforms") or () if transform["name"] != "Resample"]:
        raise _Unsupported(f"changes its audio by {effects[0]}")


def _rows(cut: Json, repeats: tuple[int, ...], origin: Origin, line: int) -> Iterator[Row]:
    if not cut["supervisions"]:
        yield Fault(origin.manifest, line, f"the cut {cut.get('id')} has no supervision.", NO_TEXT)
    for number, one in enumerate(cut["supervisions"]):
        if number in repeats:
            continue
        if one.get("text") is None:
            yield Fault(origin.manifest, line, f"the supervision {one.get('id')} has no text.", NO_TEXT)
            continue
        channels = cut["channel"] if isinstance(cut.get("channel"), int) else one.get("channel", cut.get("channel", 0))
        source, channel = _audio(cut.get("recording"), channels)
        start, length = round(cut["start"] + one["start"], 9), cut["recording"].get("duration", math.inf)
        if start < -TOLERANCE_SECONDS or start + one["duration"] > length + TOLERANCE_SECONDS:
            yield Fault(origin.manifest, line, f"the supervision {one['id']} reaches outside its recording.", _CUT_OFF)
            continue
        others = {name: value for name, value in one.items() if name not in (*_READ, "custom")} | (
            one.get("custom") or {}
        )
        values = {
            "key": one["id"],
            "source": source,
            "target": one["text"],
            "offset": max(start, 0),
            "duration": one["duration"],
            "channel": channel,
            "language": one.get("language"),
            "speaker": one.get("speaker"),
        }
        yield row_of({f"custom_{k}" if k in values else k: v for k, v in others.items()} | values, origin, line)


def _audio(recording: Json | None, channels: int | list[int]) -> tuple[str, int | None]:
    """The file or the command, and the channel in it."""
    if not recording:
        raise _Unsupported("has features but no recording")
    _refuse_transforms(recording)
    wanted = set(channels) if isinstance(channels, list) else {channels}
    for source in recording["sources"]:
        held = source["channels"]
        if wanted == set(held) or (len(wanted) == 1 and wanted < set(held)):
            if source["type"] not in ("file", "command", "url"):
                raise _Unsupported(f'has audio of the type "{source["type"]}"')
            channel = None if wanted == set(held) else held.index(min(wanted))
            return source["source"] + " |" * (source["type"] == "command"), channel
    raise _Unsupported(f"has the channels {sorted(wanted)}, which are not one file's")


def first_kind(path: Path, reading: Reading) -> str | None:
    """What kind of Lhotse's files this is, if any."""
    with contextlib.suppress(ValueError):
        for _, text in jsonl.entries(path, Reading(reading.options)):
            return kind_of(jsonl.parse(text))
    return None
