"""Builds the index of a manifest, which is its parsed form on disk (`manifest_index.py` describes the files).

The calling process splits the manifest into parts of a few thousand lines. Worker processes parse the parts and
measure their audio, and the calling process writes the results in order. Each usable utterance becomes a row of the
index, and a line that gives none is recorded as a `Fault`. A cue is a piece of a transcript with a start and an end
time, such as one subtitle.

The functions that run for each row set the speed of indexing, so they avoid pathlib and enums.
"""

import os
import time
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from accel_asr.data import manifests
from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.lengths import find_lengths, has_wrong_duration
from accel_asr.data.index.hashes import hash_of
from accel_asr.data.index.index_writer import IndexedPart, IndexWriter
from accel_asr.data.index.manifest_index import ALL_CHANNELS, COLUMNS, Flag, Index
from accel_asr.data.index.row_encoding import encode_row
from accel_asr.data.index.uncovered_speech import find_uncovered_rows, needs_speech_search
from accel_asr.data.manifests.cues import CUES, OUT_OF_RANGE
from accel_asr.data.manifests.reading import MAX_FAULTS, TOO_MANY_FAULTS, ManifestOptions, Part, ReadContext
from accel_asr.data.utterance import MISSING, UNCOVERED, DataError, Fault, Utterance
from accel_asr.utils.parallel import parallel_map

# The first this many rows of a manifest are always measured from their files, and get a fingerprint (a quick hash of
# their audio). That takes only seconds, and gives a small corpus exact lengths.
ALWAYS_MEASURED = 10_000

# If this many lines fail before the first usable one, a further missing file is taken to mean that all paths are wrong.
# Indexing then stops with an error, instead of trying millions of files. The number is a rule of thumb.
_MAX_FAULTS_BEFORE_FIRST_ROW = 1000
_PROGRESS_INTERVAL_SECONDS = 10

ProgressCallback = Callable[[str], None]


@dataclass(frozen=True)
class IndexSource:
    """A manifest, and how it is to be read."""

    path: Path
    options: ManifestOptions
    trust_duration: bool  # whether rows after the first ALWAYS_MEASURED may take their length from the manifest


@dataclass(frozen=True)
class _Task:
    """One part of the manifest, with what a worker process is to do for it."""

    part: Part
    trust_duration: bool  # whether a row may take its length from the manifest, without its audio being opened
    with_fingerprints: bool  # whether to compute a quick hash of each row's audio
    finds_speech: bool  # whether to search the audio for speech that the text does not cover


def build_index(
    source: IndexSource, folder: Path, report_progress: ProgressCallback, collect_all_faults: bool = False
) -> Index:
    """Builds an index in `folder`, which must not exist yet, and returns it opened.

    A fault that only costs a row is recorded in the index. A fault that means the manifest itself must be fixed raises
    `DataError`. With `collect_all_faults` it is recorded too, so that `accel-asr check` can list all faults at once.
    """
    folder.mkdir(parents=True)
    reading = ReadContext(source.options, folder)
    last_report = time.monotonic()
    with ExitStack() as stack:
        writer = IndexWriter(folder, source.path, stack)
        tasks = _make_tasks(manifests.read_parts(source.path, reading), source)
        with closing(parallel_map(_index_part, tasks)) as parts:
            for part in parts:
                _write_faults(writer, part, collect_all_faults)
                # Give up on a file that is probably no manifest: it has very many faults, and no more rows than faults.
                if collect_all_faults and writer.fault_count >= max(MAX_FAULTS, writer.row_count):
                    writer.add_stop_notice(Fault(source.path, 0, TOO_MANY_FAULTS))
                    break
                # Exactly the first ALWAYS_MEASURED rows keep a fingerprint, wherever the parts happen to end.
                fingerprints_to_keep = max(ALWAYS_MEASURED - writer.row_count, 0)
                part.columns["fingerprint"][fingerprints_to_keep:] = 0
                writer.add_rows(part)
                if time.monotonic() > last_report + _PROGRESS_INTERVAL_SECONDS:
                    report_progress(f"Indexing {source.path}: {writer.row_count:,} utterances so far")
                    last_report = time.monotonic()
        writer.finish(reading.stamps)
    return Index(folder, source.options.allow_pipes)


def _make_tasks(parts: Iterator[Part], source: IndexSource) -> Iterator[_Task]:
    rows_before = 0
    for part in parts:
        is_always_measured = rows_before < ALWAYS_MEASURED
        yield _Task(
            part,
            trust_duration=source.trust_duration and not is_always_measured,
            with_fingerprints=is_always_measured,
            finds_speech=source.options.joining.finds_speech,
        )
        rows_before += part.size


def _write_faults(writer: IndexWriter, part: IndexedPart, collect_all_faults: bool) -> None:
    """Writes the faults of a part. Raises `DataError` at the first fatal one, unless `collect_all_faults` is set."""
    has_no_rows_yet = not writer.row_count and not part.encoded_rows
    for fault, utterance in part.faults:
        if fault.kind == UNCOVERED:  # speech between two cues, which is listed apart from the unusable lines
            writer.add_uncovered_speech(fault)
            continue
        is_manifest_broken = fault.kind is None  # only a fault whose row can safely be left out has a kind
        is_all_audio_missing = (
            fault.kind == MISSING and has_no_rows_yet and writer.fault_count >= _MAX_FAULTS_BEFORE_FIRST_ROW
        )
        if (is_manifest_broken or is_all_audio_missing) and not collect_all_faults:
            raise DataError(fault)
        writer.add_fault(fault, utterance)


def _index_part(task: _Task) -> IndexedPart:
    """Parses, measures and encodes one part of the manifest. It runs in a worker process."""
    part = IndexedPart()
    utterances = []
    for entry in task.part.rows():
        if isinstance(entry, Utterance):
            utterances.append(entry)
        else:
            # A fault is stored with its utterance if the audio may be the cause, so that a later run can test whether
            # the audio was fixed. A cue past the end of its recording is such a fault: the file may be truncated.
            part.faults.append((entry, entry.row if entry.kind == OUT_OF_RANGE else None))
    part.uncovered_seconds = sum(fault.speech_seconds for fault, _ in part.faults)

    rows = []
    audio_infos = []
    measurements = find_lengths(utterances, task.trust_duration, with_fingerprints=task.with_fingerprints)
    for utterance, measurement in zip(utterances, measurements, strict=True):
        if isinstance(measurement, Fault):
            part.faults.append((measurement, utterance))
        else:
            rows.append(utterance)
            audio_infos.append(measurement)

    _encode_rows(part, rows, audio_infos)
    _record_traits(part, rows)
    if task.finds_speech:
        _flag_uncovered_speech(part, rows, audio_infos)
    return part


def _encode_rows(part: IndexedPart, rows: list[Utterance], audio_infos: list[AudioInfo]) -> None:
    """Sets `encoded_rows`, `columns` and `origins` of the part. An origin is a manifest file with its audio root."""
    encoded_rows = []
    records = []
    origin_positions: dict[tuple[Path | None, Path], int] = {}
    end = 0
    for utterance, audio in zip(rows, audio_infos, strict=True):
        encoded = encode_row(utterance)
        encoded_rows.append(encoded)
        end += len(encoded)
        origin = origin_positions.setdefault((utterance.manifest, utterance.root), len(origin_positions))
        records.append(_make_record(utterance, audio, end, origin))
    table = np.array(records, dtype=list(COLUMNS.items()))
    part.encoded_rows = b"".join(encoded_rows)
    part.columns = {name: table[name].copy() for name in COLUMNS}
    part.origins = [(str(manifest), str(root)) for manifest, root in origin_positions]


def _make_record(utterance: Utterance, audio: AudioInfo, end: int, origin: int) -> tuple[float, ...]:
    """Returns one row's value for each column, in the order of `COLUMNS`.

    `end` is where the row's bytes end among the part's encoded rows, and `origin` is a position in the part's origins.
    """
    path, recording_hash = _locate_recording(utterance.root, utterance.source)
    offset = utterance.offset or 0.0
    offset_centiseconds = round(offset * 100)  # rounded, so that 1.23 and 1.2300001 count as the same place
    audio_hash = hash_of(f"{path} {utterance.span} {offset_centiseconds} {utterance.channel}")
    return (
        end,
        origin,
        audio.seconds,
        audio.rate,
        _compute_flags(utterance, audio),
        utterance.marks,
        audio.quirks,
        offset,
        ALL_CHANNELS if utterance.channel is None else utterance.channel,
        audio.size,
        hash_of(utterance.key),
        _hash_speaker(utterance.speaker) if utterance.speaker else 0,
        recording_hash,
        audio_hash,
        zlib.crc32(utterance.target.lower().encode(errors="surrogatepass")),
        audio.fingerprint,
        audio.stamp,
    )


# Neighbouring rows mostly share their root folder, and often their recording and their speaker.
_resolve_folder = lru_cache(maxsize=1024)(os.path.realpath)
_hash_speaker = lru_cache(maxsize=1024)(hash_of)


@lru_cache(maxsize=1024)
def _locate_recording(root: Path, source: str) -> tuple[str, int]:
    """Returns the normalized absolute path of an audio file, and the hash of that path."""
    path = os.path.normpath(os.path.join(_resolve_folder(root), source))  # noqa: PTH118 - pathlib is slow
    return path, hash_of(path)


_FLAG_BITS = {flag.name: flag.value for flag in Flag}  # plain integers, since arithmetic on an enum is slow


def _compute_flags(utterance: Utterance, audio: AudioInfo) -> int:
    """Returns a row's `Flag` bits, except for the two that `_flag_uncovered_speech` sets."""
    flags = 0
    if utterance.has_own_key:
        flags |= _FLAG_BITS["OWN_KEY"]
    if utterance.channel is None and audio.channels > 1:
        flags |= _FLAG_BITS["MIXED"]
    if has_wrong_duration(utterance, audio.seconds):
        flags |= _FLAG_BITS["MISDECLARED"]
    if not utterance.target:
        flags |= _FLAG_BITS["EMPTY"]
    if utterance.offset is None:
        flags |= _FLAG_BITS["UNTIMED"]
    if utterance.span is not None:
        flags |= _FLAG_BITS["IN_CONTAINER"]
        if utterance.source.lower().endswith(".tar"):
            flags |= _FLAG_BITS["IN_SHARD"]
    return flags


def _record_traits(part: IndexedPart, rows: list[Utterance]) -> None:
    """Records in `part` the names of the rows' extra fields, and the first row that has each trait.

    A trait is a character, a language, or one of the four combinations of having cues and having an empty transcript.
    `Corpus.sample` includes these rows, so that a vocabulary which is built from a sample misses nothing.
    """
    first_row_with = part.first_row_with
    seen_characters: set[str] = set()
    for position, utterance in enumerate(rows):
        text = unicodedata.normalize("NFC", utterance.target)  # a vocabulary has accents composed
        if not seen_characters.issuperset(text):
            for character in set(text) - seen_characters:
                first_row_with[character] = position
            seen_characters.update(text)
        first_row_with.setdefault(f"language {utterance.language}", position)
        first_row_with.setdefault(f"timed {CUES in utterance.extra}, silent {not utterance.target}", position)
        part.extra_fields.update(dict.fromkeys(utterance.extra))


def _flag_uncovered_speech(part: IndexedPart, rows: list[Utterance], audio_infos: list[AudioInfo]) -> None:
    """Searches for speech that the rows' text does not cover, and adds it to the flags and the faults of `part`."""
    clips = {
        position: (utterance, audio_infos[position].seconds)
        for position, utterance in enumerate(rows)
        if needs_speech_search(utterance)
    }
    for uncovered in find_uncovered_rows(clips):
        part.columns["flags"][uncovered.row] |= uncovered.flag.value
        part.uncovered_seconds += uncovered.seconds
        part.faults += [(fault, None) for fault in uncovered.faults]
