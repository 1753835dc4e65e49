"""Building an index. One process reads the manifest; the others parse its parts and measure their audio."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_asr import disk
from accel_asr.data import formats
from accel_asr.data.cues import CUES, OUT_OF_RANGE
from accel_asr.data.formats.reading import Options, Part, Reading
from accel_asr.data.index import (
    ABOUT_FILE,
    COLUMNS,
    FAULTS_FILE,
    ROWS_FILE,
    About,
    Flag,
    Index,
    encode_fault,
    encode_row,
)
from accel_asr.data.lengths import Length, is_misdeclared, lengths_of
from accel_asr.data.manifest import MISSING, DataError, Fault, Utterance
from accel_asr.data.parallel import in_parallel

ALWAYS_MEASURED = 10_000  # rows. It takes seconds, and a small corpus then has exact lengths in any format.

_HOPELESS = 1000  # missing files before the first that is there
_SECONDS_BETWEEN_NEWS = 10

Say = Callable[[str], None]


@dataclass
class _Indexed:
    rows: bytes
    columns: dict[str, NDArray[Any]]
    origins: list[tuple[str, str]]
    faults: list[tuple[Fault, Utterance | None]]
    extra: dict[str, None] = field(default_factory=dict)
    witnesses: dict[str, int] = field(default_factory=dict)  # the first row with each character and each language


def _hash(text: str) -> int:
    """Keys are held out in the order of this, so it is part of the checkpoint format."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8])


_resolved = lru_cache(maxsize=1024)(os.path.realpath)


def _numbers(one: Utterance, length: Length) -> tuple[Any, ...]:
    """The columns after `end` and `origin`."""
    recording = os.path.normpath(os.path.join(_resolved(one.root), one.source))  # noqa: PTH118 - pathlib is slow
    flags = (
        Flag.MIXED.value * (one.channel is None and length.channels > 1)
        + Flag.MISDECLARED.value * is_misdeclared(one, length.seconds)
        + Flag.EMPTY.value * (not one.target)
        + Flag.IN_SHARD.value * (one.span is not None and one.source.lower().endswith(".tar"))
        + Flag.OWN_KEY.value * one.has_own_key
    )
    place = f"{recording} {one.span} {round((one.offset or 0) * 100)} {one.channel}"
    speaker = _hash(one.speaker) if one.speaker else 0
    return length.seconds, length.rate, flags, _hash(one.key), speaker, _hash(recording), _hash(place)


def _index_part(task: tuple[Part, bool]) -> _Indexed:
    part, trust = task
    rows = list(part.rows())
    utterances = [row for row in rows if isinstance(row, Utterance)]
    # A cue past the end may be the fault of a recording that was cut short.
    faults = [(one, one.row if one.kind == OUT_OF_RANGE else None) for one in rows if isinstance(one, Fault)]
    result = _Indexed(b"", {}, [], faults)
    encoded, numbers, origins, characters, end = list[bytes](), [], dict[tuple[Path | None, Path], int](), set[str](), 0
    for one, length in zip(utterances, lengths_of(utterances, trust), strict=True):
        if isinstance(length, Fault):
            result.faults.append((length, one))
            continue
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
    result.rows, result.columns = b"".join(encoded), {name: table[name].copy() for name in COLUMNS}
    result.origins = [(str(manifest), str(root)) for manifest, root in origins]
    return result


def _tasks(parts: Iterator[Part], trust: bool) -> Iterator[tuple[Part, bool]]:
    before = 0
    for part in parts:
        yield part, trust and before >= ALWAYS_MEASURED
        before += part.size


def build_index(path: Path, options: Options, trust: bool, folder: Path, say: Say, go_on: bool = False) -> Index:
    """In a new folder. A fault that is more than a row to leave out ends it at once, unless it should `go_on`."""
    folder.mkdir(parents=True)
    reading, about, last_news = Reading(options, folder), About(manifest=str(path)), time.monotonic()
    origins, witnesses, extra = dict[tuple[str, str], int](), dict[str, int](), dict[str, None]()
    with ExitStack() as stack:
        names = [ROWS_FILE, FAULTS_FILE, *(f"{name}.bin" for name in COLUMNS)]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for part in stack.enter_context(closing(in_parallel(_index_part, _tasks(formats.parts(path, reading), trust)))):
            for fault, utterance in part.faults:
                is_hopeless = fault.kind == MISSING and about.faults >= _HOPELESS and not (about.rows or part.rows)
                if (fault.kind is None or is_hopeless) and not go_on:
                    raise DataError(fault)
                files[FAULTS_FILE].write(encode_fault(fault, utterance))
                about.faults += 1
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
    for name in names:
        disk.sync(folder / name)
    about.origins, about.extra, about.stamps = list(origins), list(extra), reading.stamps
    about.witnesses = sorted(set(witnesses.values()))
    disk.write_file(folder / ABOUT_FILE, json.dumps(about.model_dump()).encode())
    return Index(folder)
