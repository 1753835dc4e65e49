"""Building an index. One process reads the manifest; the others parse its parts and measure their audio."""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_asr.data import manifests as formats
from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.lengths import is_misdeclared, lengths_of
from accel_asr.data.index.manifest_index import (
    ABOUT_FILE,
    ALL_CHANNELS,
    COLUMNS,
    FAULTS_FILE,
    FILES,
    ROWS_FILE,
    UNCOVERED_FILE,
    About,
    Flag,
    Index,
    checksum,
    encode_fault,
    encode_row,
)
from accel_asr.data.index.uncovered_speech import needs_search, uncovered_rows
from accel_asr.data.manifests.cues import CUES, OUT_OF_RANGE
from accel_asr.data.manifests.reading import MAX_FAULTS, TOO_MANY_FAULTS, ManifestOptions, Part, Reading
from accel_asr.data.utterance import MISSING, UNCOVERED, DataError, Fault, Utterance
from accel_asr.utils import disk
from accel_asr.utils.parallel import parallel_map

# This many rows are measured and fingerprinted. It takes seconds, and a small corpus then has exact lengths.
ALWAYS_MEASURED = 10_000

_HOPELESS = 1000  # missing files before the first that is there
_SECONDS_BETWEEN_NEWS = 10

Say = Callable[[str], None]


@dataclass(frozen=True)
class _Task:
    part: Part
    trust: bool
    with_fingerprints: bool
    finds_speech: bool


@dataclass
class _Indexed:
    rows: bytes
    columns: dict[str, NDArray[Any]]
    origins: list[tuple[str, str]]
    faults: list[tuple[Fault, Utterance | None]]
    uncovered_seconds: float = 0.0
    extra: dict[str, None] = field(default_factory=dict)
    witnesses: dict[str, int] = field(default_factory=dict)  # the first row with each character and each language


def hash_of(text: str) -> int:
    """Keys are held out in the order of this, so it is part of the checkpoint format."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8])


_resolved = lru_cache(maxsize=1024)(os.path.realpath)
_speaker_hash = lru_cache(maxsize=1024)(hash_of)


@lru_cache(maxsize=1024)
def _recording(root: Path, source: str) -> tuple[str, int]:
    """Its path, and the hash of that."""
    path = os.path.normpath(os.path.join(_resolved(root), source))  # noqa: PTH118 - pathlib is slow
    return path, hash_of(path)


# Plain numbers, since reading an enum's value for each row would slow indexing down.
_BIT = {flag.name: flag.value for flag in Flag}


def _flags(one: Utterance, length: AudioInfo) -> int:
    flags = _BIT["OWN_KEY"] if one.has_own_key else 0
    if one.channel is None and length.channels > 1:
        flags |= _BIT["MIXED"]
    if is_misdeclared(one, length.seconds):
        flags |= _BIT["MISDECLARED"]
    if not one.target:
        flags |= _BIT["EMPTY"]
    if one.offset is None:
        flags |= _BIT["UNTIMED"]
    if one.span is not None:
        flags |= _BIT["PART_OF_A_FILE"]
        if one.source.lower().endswith(".tar"):
            flags |= _BIT["IN_SHARD"]
    return flags


def _numbers(one: Utterance, length: AudioInfo) -> tuple[Any, ...]:
    """The columns after `end` and `origin`."""
    recording, recording_hash = _recording(one.root, one.source)
    place = f"{recording} {one.span} {round((one.offset or 0) * 100)} {one.channel}"
    speaker = _speaker_hash(one.speaker) if one.speaker else 0
    channel = ALL_CHANNELS if one.channel is None else one.channel
    text = zlib.crc32(one.target.lower().encode(errors="surrogatepass"))
    bits = _flags(one, length), one.marks, length.quirks
    facts = length.seconds, length.rate, *bits, one.offset or 0.0, channel, length.size
    return *facts, hash_of(one.key), speaker, recording_hash, hash_of(place), text, length.fingerprint, length.stamp


def _index_part(task: _Task) -> _Indexed:
    rows = list(task.part.rows())
    utterances = [row for row in rows if isinstance(row, Utterance)]
    # A cue past the end may be the fault of a recording that was cut short.
    faults = [(one, one.row if one.kind == OUT_OF_RANGE else None) for one in rows if isinstance(one, Fault)]
    result = _Indexed(b"", {}, [], faults, sum(fault.speech_seconds for fault, _ in faults))
    to_search: dict[int, tuple[Utterance, float]] = {}
    encoded, numbers, origins, characters, end = list[bytes](), [], dict[tuple[Path | None, Path], int](), set[str](), 0
    lengths = lengths_of(utterances, task.trust, with_fingerprints=task.with_fingerprints)
    for one, length in zip(utterances, lengths, strict=True):
        if isinstance(length, Fault):
            result.faults.append((length, one))
            continue
        if task.finds_speech and needs_search(one):
            to_search[len(encoded)] = one, length.seconds
        if not characters.issuperset(one.target):
            result.witnesses |= dict.fromkeys(set(one.target) - characters, len(encoded))
            characters.update(one.target)
        result.witnesses.setdefault(f"language {one.language}", len(encoded))
        result.witnesses.setdefault(f"timed {CUES in one.extra}, silent {not one.target}", len(encoded))
        result.extra.update(dict.fromkeys(one.extra))
        encoded.append(encode_row(one))
        end += len(encoded[-1])
        numbers.append((end, origins.setdefault((one.manifest, one.root), len(origins)), *_numbers(one, length)))
    table = np.array(numbers, list(COLUMNS.items()))
    for uncovered in uncovered_rows(to_search):
        table["flags"][uncovered.row] |= uncovered.flag.value
        result.uncovered_seconds += uncovered.seconds
        result.faults += ((fault, None) for fault in uncovered.faults)
    result.rows, result.columns = b"".join(encoded), {name: table[name].copy() for name in COLUMNS}
    result.origins = [(str(manifest), str(root)) for manifest, root in origins]
    return result


def _tasks(parts: Iterator[Part], trust: bool, options: ManifestOptions) -> Iterator[_Task]:
    before = 0
    for part in parts:
        is_early = before < ALWAYS_MEASURED
        yield _Task(part, trust and not is_early, is_early, options.joining.finds_speech)
        before += part.size


def build_index(
    path: Path, options: ManifestOptions, trust: bool, folder: Path, say: Say, go_on: bool = False
) -> Index:
    """In a new folder. A fault that is more than a row to leave out ends it at once, unless it should `go_on`."""
    folder.mkdir(parents=True)
    reading, about, last_news = Reading(options, folder), About(manifest=str(path)), time.monotonic()
    origins, witnesses, extra = dict[tuple[str, str], int](), dict[str, int](), dict[str, None]()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        tasks = _tasks(formats.parts(path, reading), trust, options)
        for part in stack.enter_context(closing(parallel_map(_index_part, tasks))):
            for fault, utterance in part.faults:
                if fault.kind == UNCOVERED:
                    files[UNCOVERED_FILE].write(encode_fault(fault, None))
                    continue
                is_hopeless = fault.kind == MISSING and about.faults >= _HOPELESS and not (about.rows or part.rows)
                if (fault.kind is None or is_hopeless) and not go_on:
                    raise DataError(fault)
                files[FAULTS_FILE].write(encode_fault(fault, utterance))
                about.faults += 1
            if go_on and about.faults >= max(MAX_FAULTS, about.rows):
                files[FAULTS_FILE].write(encode_fault(Fault(path, 0, TOO_MANY_FAULTS), None))
                break
            about.uncovered_seconds += part.uncovered_seconds
            part.columns["fingerprint"][max(ALWAYS_MEASURED - about.rows, 0) :] = 0  # whatever the parts' sizes
            numbers = np.array([origins.setdefault(one, len(origins)) for one in part.origins], COLUMNS["origin"])
            part.columns["origin"] = numbers[part.columns["origin"]]
            part.columns["end"] += about.size
            for name, values in part.columns.items():
                files[f"{name}.bin"].write(values.tobytes())
            files[ROWS_FILE].write(part.rows)
            witnesses = {name: about.rows + row for name, row in part.witnesses.items()} | witnesses
            extra |= part.extra
            about.rows, about.size = about.rows + len(part.columns["end"]), about.size + len(part.rows)
            if time.monotonic() > last_news + _SECONDS_BETWEEN_NEWS:
                say(f"Indexing {path}: {about.rows:,} utterances so far")
                last_news = time.monotonic()
    for name in FILES:
        disk.sync(folder / name)
        about.checksums[name] = checksum(folder / name)
    about.origins, about.extra, about.stamps = list(origins), list(extra), reading.stamps
    about.witnesses = sorted(set(witnesses.values()))
    disk.write_file(folder / ABOUT_FILE, json.dumps(about.model_dump()).encode())
    return Index(folder, options.allow_pipes)
