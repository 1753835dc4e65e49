"""Finds audio files that no row names. Only the folders that hold named audio are listed, and none below them."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_asr.data import manifests as formats
from accel_asr.data.checks.observations import MOST_EXAMPLES, Example, Tally
from accel_asr.data.index.building import hash_of
from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.manifest_index import isin_sorted
from accel_asr.data.manifests import selecting, tree
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import PART_ROWS, ManifestOptions, Part, Reading, Row
from accel_asr.data.utterance import Utterance
from accel_asr.utils.parallel import chunk_ranges, parallel_map

Named = tuple[set[str], NDArray[np.uint64]]  # the folders of some audio files, and a hash of each file's path

_real_folder = lru_cache(maxsize=4096)(os.path.realpath)


def unnamed_audio(rows: Rows, manifests: Sequence[Path], options: ManifestOptions) -> Tally:
    """`rows` are all that the `manifests` hold. Audio that a split beside them names does not count."""
    _real_folder.cache_clear()
    first_of_each_file = np.sort(np.unique(rows.column("recording"), return_index=True)[1])
    recordings = rows.take(first_of_each_file)
    with closing(parallel_map(partial(_named_by_rows, recordings), chunk_ranges(len(recordings), PART_ROWS))) as parts:
        named = list(parts)
    named.append(_named(utterance or fault for index in rows.indexes for fault, utterance in index.faults()))
    folders = sorted(set().union(*(folders for folders, _ in named)))
    unnamed = _without(itertools.chain.from_iterable(map(_audio_in, folders)), named)

    without_running_anything = replace(options, allow_pipes=False, joining=Joining(False))
    for manifest in _splits_beside(manifests) if unnamed else ():
        with closing(parallel_map(_named_by_part, formats.parts(manifest, Reading(without_running_anything)))) as parts:
            unnamed = _without(unnamed, list(parts))
    return Tally(len(unnamed), [Example(path, 0) for path in unnamed[:MOST_EXAMPLES]])


def _named_by_rows(rows: Rows, numbers: range) -> Named:
    return _named(rows[number] for number in numbers)


def _named_by_part(part: Part) -> Named:
    return _named(part.rows())


def _named(rows: Iterable[Row]) -> Named:
    folders, hashes = set(), []
    for path in itertools.chain.from_iterable(map(_files_of, rows)):
        folder, name = os.path.split(path)
        folders.add(folder := _real_folder(folder))
        hashes.append(hash_of(os.path.join(folder, name)))  # noqa: PTH118 - pathlib is slow
    return folders, np.array(hashes, np.uint64)


def _files_of(row: Row) -> list[str]:
    if not isinstance(row, Utterance):
        if row.row is not None:
            return _files_of(row.row)
        # Audio with no transcript beside it is a problem already.
        return [str(row.file)] if _is_audio(str(row.file)) else []
    if row.span is not None:
        return []
    sources = [row.source]
    if row.is_command:
        sources = list(filter(_is_audio, (word.strip("'\"") for word in row.source.split())))
    return [os.path.join(row.root, source) for source in sources]  # noqa: PTH118


def _is_audio(name: str) -> bool:
    return name.lower().endswith(tree.AUDIO_SUFFIXES)


def _audio_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            visible = (entry for entry in entries if not entry.name.startswith("."))
            return sorted(entry.path for entry in visible if _is_audio(entry.name) and entry.is_file())
    except OSError:  # the rows that name a missing folder are problems already
        return []


def _without(paths: Iterable[str], named: Sequence[Named]) -> list[str]:
    known = np.sort(np.concatenate([np.zeros(0, np.uint64), *(hashes for _, hashes in named)]))
    remaining, left = iter(paths), list[str]()
    while batch := list(itertools.islice(remaining, PART_ROWS)):
        is_named = isin_sorted(np.array(list(map(hash_of, batch)), np.uint64), known)
        left += itertools.compress(batch, ~is_named)
    return left


def _splits_beside(manifests: Sequence[Path]) -> list[Path]:
    """The splits of a corpus often share one folder of audio, and a check may be given only one of them."""
    found = [selected[0] for selected in map(selecting.parse, manifests) if selected]
    for folder in dict.fromkeys(manifest.parent for manifest in manifests):
        found += filter(_lists_audio_files, _splits_in(folder))
    return [path for path in dict.fromkeys(found) if path not in manifests]


def _splits_in(folder: Path) -> Iterator[Path]:
    if os.access(folder, os.R_OK):
        for paths in tree.splits_in(folder).values():
            yield from paths


def _lists_audio_files(path: Path) -> bool:
    if path.is_dir():
        return any(os.access(path / name, os.R_OK) for name in tree.OWN_MANIFESTS)
    return path.suffix.lower() not in tree.SHARD_SUFFIXES
