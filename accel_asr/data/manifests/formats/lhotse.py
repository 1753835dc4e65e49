"""Reads Lhotse's manifests, without importing Lhotse. Each supervision becomes an utterance.

In Lhotse's terms, a recording describes audio files, and a supervision is a transcript with its times. A cut is a range
of a recording together with the supervisions that it touches. The manifest is either a file of cuts, or one of a pair
of files that hold the recordings and the supervisions.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from accel_asr.data.audio.audio_io import TOLERANCE_SECONDS
from accel_asr.data.manifests.columns import map_columns
from accel_asr.data.manifests.fields import parse_row
from accel_asr.data.manifests.formats import jsonl
from accel_asr.data.manifests.reading import Origin, Part, ReadContext, Row, make_parts, weigh_by_length
from accel_asr.data.utterance import NO_AUDIO, NO_TEXT, DataError, Fault

# Values of `Fault.kind`.
_UNSUPPORTED = "with audio that only Lhotse can make"
_OUTSIDE_AUDIO = "with a supervision that reaches outside its audio"

# The keys of a supervision that have a meaning here. Its other keys, and those inside "custom", become extra fields.
_STANDARD_KEYS = ("id", "recording_id", "start", "duration", "channel", "text", "language", "speaker", "custom")
# The JSON is used without checking its structure first. These are the errors that a wrong structure raises.
_STRUCTURE_ERRORS = (KeyError, TypeError, AttributeError, IndexError, OverflowError)

_JsonObject = dict[str, Any]
_FileType = Literal["cuts", "recordings", "supervisions"]
# A cut that is not parsed yet: its line number, its JSON text, and the indexes of its supervisions that an earlier cut
# had too. It is a plain tuple because millions of them are pickled for worker processes.
_CutText = tuple[int, str, tuple[int, ...]]


class _UnsupportedCut(Exception):
    """The cut's audio is no plain range of a file. The message continues a sentence that starts with "the cut"."""


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of a Lhotse manifest, or None if the file is not one."""
    file_type = _detect_file_type(path, context)
    if file_type is None:
        return None
    if file_type == "cuts":
        manifest = path
        cuts = _read_cuts(path, context)
    elif file_type == "supervisions":
        manifest = path
        cuts = _make_cuts(manifest, _find_partner_file(path, file_type, context), context)
    else:
        manifest = _find_partner_file(path, file_type, context)
        cuts = _make_cuts(manifest, path, context)
    return make_parts(cuts, partial(_parse_cut_text, context.make_origin(manifest, is_json=True)), weigh_by_length)


def _detect_file_type(path: Path, context: ReadContext) -> _FileType | None:
    """Returns which of Lhotse's files this is, going by its first row. Returns None if it is none of them."""
    if not jsonl.is_json(path, context):
        return None
    try:
        # A new context keeps this trial reading from recording the file's faults a second time.
        first_row = next(jsonl.read_row_texts(path, ReadContext(context.options)), None)
        if first_row is None:
            return None
        _, text = first_row
        return _classify_row(jsonl.parse_object(text))
    except ValueError:  # The reader of plain JSON rows reports what is wrong.
        return None


def _classify_row(values: _JsonObject) -> _FileType | None:
    if "supervisions" in values or "tracks" in values:
        return "cuts"
    if {"sources", "sampling_rate"} <= values.keys():
        return "recordings"
    # A row with these keys that also names an audio file is a plain row.
    if {"recording_id", "start", "duration"} <= values.keys() and "source" not in map_columns(tuple(values)).by_field:
        return "supervisions"
    return None


def _find_partner_file(path: Path, file_type: _FileType, context: ReadContext) -> Path:
    """Returns the file of supervisions that goes with a file of recordings, or the other way round."""
    partner_type = "supervisions" if file_type == "recordings" else "recordings"
    partner = path.with_name(path.name.replace(file_type, partner_type))
    if partner == path or not context.exists(partner):
        message = (
            f"these are Lhotse's {file_type}, without their {partner_type}. Give the cuts, or put both files side by "
            'side, with names that differ only in "recordings" and "supervisions".'
        )
        raise DataError(Fault(path, 0, message))
    return partner


def _read_cuts(path: Path, context: ReadContext) -> Iterator[_CutText]:
    """Yields the cuts of a file, and notes which of their supervisions an earlier cut had too.

    Every cut that touches a supervision lists it whole. So if a recording was cut at fixed times, the supervisions on
    the borders are listed twice, and must be read only once. `context.seen_supervisions` collects them across files.
    """
    root = context.audio_root_for(path)
    for line, text in jsonl.read_row_texts(path, context):
        repeated_indexes = []
        # What is wrong with a cut is reported later, by `_parse_cut_text`.
        with contextlib.suppress(ValueError, RecursionError, _UnsupportedCut, *_STRUCTURE_ERRORS):
            cut = _unwrap_padding(json.loads(text))
            # A cut that will be left out for its transforms must not make its supervisions count as read.
            _refuse_transforms(cut["recording"])
            source = cut["recording"]["sources"][0]["source"]
            channel = str(cut.get("channel"))
            for index, supervision in enumerate(cut["supervisions"]):
                start = round(cut["start"] + supervision["start"], 3)
                identity = hash((supervision["id"], root, source, channel, start, supervision["text"]))
                if identity in context.seen_supervisions:
                    repeated_indexes.append(index)
                context.seen_supervisions.add(identity)
        yield line, text, tuple(repeated_indexes)


def _make_cuts(supervisions: Path, recordings: Path, context: ReadContext) -> Iterator[_CutText]:
    """Yields, for each supervision, a cut of its whole recording, so that both sorts of manifest are parsed alike."""
    recording_texts = {str(values.get("id")): text for _, text, values in _read_objects(recordings, context)}
    for line, text, values in _read_objects(supervisions, context):
        recording_id = str(values.get("recording_id"))
        if recording_id in recording_texts:
            yield line, f'{{"start": 0, "supervisions": [{text}], "recording": {recording_texts[recording_id]}}}', ()
        else:
            message = f'the recording "{recording_id}" is not in {recordings}.'
            context.faults.append(Fault(supervisions, line, message, NO_AUDIO))


def _read_objects(path: Path, context: ReadContext) -> Iterator[tuple[int, str, _JsonObject]]:
    """Yields each row's line number, its text, and its parsed object. A row that does not parse becomes a fault."""
    for line, text in jsonl.read_row_texts(path, context):
        try:
            yield line, text, jsonl.parse_object(text)
        except ValueError as error:
            context.add_fault(Fault(path, line, str(error)))


def _parse_cut_text(origin: Origin, cut_text: _CutText) -> list[Row]:
    """Returns the rows of one cut, or one fault if the cut as a whole cannot be used."""
    line, text, repeated_indexes = cut_text
    try:
        cut = _unwrap_padding(jsonl.parse_object(text))
        rows: list[Row] = []
        if not cut["supervisions"]:
            rows.append(Fault(origin.manifest, line, f"the cut {cut.get('id')} has no supervision.", NO_TEXT))
        for index, supervision in enumerate(cut["supervisions"]):
            if index not in repeated_indexes:
                rows.append(_parse_supervision(supervision, cut, origin, line))
        return rows
    except _UnsupportedCut as error:
        message = f"the cut {error}. Write its audio out with CutSet.save_audios."
        return [Fault(origin.manifest, line, message, _UNSUPPORTED)]
    except ValueError as error:
        return [Fault(origin.manifest, line, str(error))]
    except _STRUCTURE_ERRORS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        return [Fault(origin.manifest, line, f"this is not a Lhotse cut: {cause}.")]


def _parse_supervision(supervision: _JsonObject, cut: _JsonObject, origin: Origin, line: int) -> Row:
    """Returns one supervision of a cut as an utterance, timed from the start of the audio file."""
    if supervision.get("text") is None:
        return Fault(origin.manifest, line, f"the supervision {supervision.get('id')} has no text.", NO_TEXT)
    # A cut of one channel gives it as a number. A cut of several gives a list, from which the supervision chooses.
    cut_channels: Any = cut.get("channel", 0)
    is_mono_cut = isinstance(cut.get("channel"), int)
    channels = cut_channels if is_mono_cut else supervision.get("channel", cut_channels)
    source, channel = _find_source(cut.get("recording"), channels)

    start = round(cut["start"] + supervision["start"], 9)
    recording_seconds = cut["recording"].get("duration", math.inf)
    if start < -TOLERANCE_SECONDS or start + supervision["duration"] > recording_seconds + TOLERANCE_SECONDS:
        message = f"the supervision {supervision['id']} reaches outside its recording."
        return Fault(origin.manifest, line, message, _OUTSIDE_AUDIO)

    extra = {name: value for name, value in supervision.items() if name not in _STANDARD_KEYS}
    extra = extra | (supervision.get("custom") or {})
    fields = {
        "key": supervision["id"],
        "source": source,
        "target": supervision["text"],
        "offset": max(start, 0),  # Within the tolerance above, the start may be slightly negative.
        "duration": supervision["duration"],
        "channel": channel,
        "language": supervision.get("language"),
        "speaker": supervision.get("speaker"),
    }
    renamed_extra = {f"custom_{name}" if name in fields else name: value for name, value in extra.items()}
    return parse_row(renamed_extra | fields, origin, line)


def _unwrap_padding(cut: _JsonObject) -> _JsonObject:
    """Returns the cut itself or, if it only pads another cut with silence, that inner cut.

    Lhotse writes a padded cut as a mix of tracks. A real mix raises `_UnsupportedCut`.
    """
    _refuse_transforms(cut)
    if "tracks" not in cut:
        return cut
    inner_cuts = [
        track["cut"] for track in cut["tracks"] if "PaddingCut" not in (track.get("type"), track["cut"].get("type"))
    ]
    if len(inner_cuts) != 1:
        raise _UnsupportedCut(f"mixes {len(inner_cuts)} tracks")
    return _unwrap_padding(inner_cuts[0])


def _refuse_transforms(cut_or_recording: _JsonObject) -> None:
    """Raises `_UnsupportedCut` for any transform but resampling. One such as Speed changes the times."""
    names = [transform["name"] for transform in cut_or_recording.get("transforms") or ()]
    for name in names:
        if name != "Resample":
            raise _UnsupportedCut(f"changes its audio by {name}")


def _find_source(recording: _JsonObject | None, channels: int | list[int]) -> tuple[str, int | None]:
    """Returns the file or shell command that holds these channels, and which of its channels to read, or None for all.

    A recording may consist of several files. Lhotse numbers the channels across all of them.
    """
    if not recording:
        raise _UnsupportedCut("has features but no recording")
    _refuse_transforms(recording)
    wanted = set(channels) if isinstance(channels, list) else {channels}
    for source in recording["sources"]:
        file_channels = source["channels"]
        if wanted == set(file_channels):
            channel = None
        elif len(wanted) == 1 and wanted < set(file_channels):  # one of the file's several channels
            channel = file_channels.index(min(wanted))
        else:
            continue
        # A URL is let through so that `parse_row` refuses it, with its own advice.
        if source["type"] not in ("file", "command", "url"):
            raise _UnsupportedCut(f'has audio of the type "{source["type"]}"')
        # `parse_row` takes a source that ends in "|" for a shell command, as Kaldi does.
        command_mark = " |" if source["type"] == "command" else ""
        return source["source"] + command_mark, channel
    raise _UnsupportedCut(f"has the channels {sorted(wanted)}, which are not one file's")
