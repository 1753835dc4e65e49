"""Finds audio files that no manifest names (refers to), and that were therefore probably forgotten.

A row is a usable utterance of a manifest, and a fault describes a line that gave no row. Both can name audio files.

A folder is searched only if a named file lies directly in it. Its subfolders are not searched. Paths are handled as
strings and compared by their hashes, because there may be millions and pathlib is slow.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accel_asr.data import manifests
from accel_asr.data.checks.observations import MAX_EXAMPLES, Example, Tally
from accel_asr.data.index.hashes import Hashes, hash_of, isin_sorted
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests import selecting, tree
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import PART_ROWS, ManifestOptions, Part, ReadContext, Row
from accel_asr.data.utterance import Fault
from accel_asr.utils.parallel import chunk_ranges, parallel_map

_resolve_folder = lru_cache(maxsize=4096)(os.path.realpath)


class _NamedFiles(NamedTuple):
    """The audio files that some rows name."""

    folders: set[str]  # the folders that hold the files, with symbolic links resolved
    path_hashes: Hashes


def unnamed_audio(rows: Rows, manifest_paths: Sequence[Path], options: ManifestOptions) -> Tally:
    """Counts the audio files that lie beside those of `rows`, but that no manifest names.

    `rows` must be all rows of the manifests at `manifest_paths`. The splits of a dataset often share one folder of
    audio, and `check` may be given only one split. So a file does not count if another split's manifest names it.
    """
    _resolve_folder.cache_clear()  # links may have changed since an earlier call
    named = _collect_from_indexes(rows)
    folders = sorted({folder for files in named for folder in files.folders})
    audio_paths = itertools.chain.from_iterable(map(_list_audio_files, folders))
    unnamed = _remove_named(audio_paths, named)
    if unnamed:
        for split in _find_other_splits(manifest_paths):
            unnamed = _remove_named(unnamed, _collect_from_manifest(split, options))
    return Tally(len(unnamed), [Example(path, 0) for path in unnamed[:MAX_EXAMPLES]])


def _collect_from_indexes(rows: Rows) -> list[_NamedFiles]:
    """Returns the files that the rows name, and those of the manifests' lines that were unusable and gave no row."""
    # Many rows may be segments of one file, so only one row is read for each. "recording" is a hash of the file's path.
    _, first_row_of_each_file = np.unique(rows.column("recording"), return_index=True)
    recordings = rows.take(np.sort(first_row_of_each_file))
    chunks = chunk_ranges(len(recordings), PART_ROWS)
    with closing(parallel_map(partial(_collect_from_chunk, recordings), chunks)) as results:
        named = list(results)
    unusable = (utterance or fault for index in rows.indexes for fault, utterance in index.faults())
    return [*named, _collect_files(unusable)]


def _collect_from_manifest(path: Path, options: ManifestOptions) -> list[_NamedFiles]:
    """Returns the files that a manifest names.

    Only the paths are needed. So it runs none of the manifest's shell commands, and `Joining(False)` turns off the
    joining of subtitle lines into longer rows.
    """
    reading = ReadContext(replace(options, allow_pipes=False, joining=Joining(False)))
    with closing(parallel_map(_collect_from_part, manifests.read_parts(path, reading))) as results:
        return list(results)


def _collect_from_chunk(rows: Rows, chunk: range) -> _NamedFiles:
    return _collect_files(rows[row] for row in chunk)


def _collect_from_part(part: Part) -> _NamedFiles:
    return _collect_files(part.rows())


def _collect_files(entries: Iterable[Row]) -> _NamedFiles:
    """Returns the files that these utterances and faults name."""
    folders = set()
    path_hashes = []
    for entry in entries:
        for path in _find_audio_paths(entry):
            folder, name = os.path.split(path)
            folder = _resolve_folder(folder)
            folders.add(folder)
            path_hashes.append(hash_of(os.path.join(folder, name)))  # noqa: PTH118
    return _NamedFiles(folders, np.array(path_hashes, np.uint64))


def _find_audio_paths(entry: Row) -> list[str]:
    """Returns the paths of the audio files that an utterance or a fault names."""
    if isinstance(entry, Fault):
        if entry.row is not None:  # the line could be parsed into an utterance
            return _find_audio_paths(entry.row)
        # The fault may be about an audio file that has no transcript beside it. That file is reported as a fault
        # already, so it counts as named here.
        return [str(entry.file)] if _has_audio_suffix(str(entry.file)) else []
    if entry.span is not None:  # the audio is inside an archive
        return []
    sources = [entry.source]
    if entry.is_command:  # a shell command as in Kaldi's wav.scp, such as "flac -dc a.flac |"
        words = [word.strip("'\"") for word in entry.source.split()]
        sources = [word for word in words if _has_audio_suffix(word)]
    return [os.path.join(entry.root, source) for source in sources]  # noqa: PTH118


def _has_audio_suffix(name: str) -> bool:
    return name.lower().endswith(tree.AUDIO_SUFFIXES)


def _list_audio_files(folder: str) -> list[str]:
    """Returns the sorted paths of the audio files directly in a folder, without hidden files."""
    try:
        with os.scandir(folder) as entries:
            visible = (entry for entry in entries if not entry.name.startswith("."))
            return sorted(entry.path for entry in visible if _has_audio_suffix(entry.name) and entry.is_file())
    except OSError:  # rows that name a missing folder are reported as missing audio
        return []


def _remove_named(paths: Iterable[str], named: Sequence[_NamedFiles]) -> list[str]:
    """Returns the paths that are not among the named files. It takes a chunk of paths at a time, to save memory."""
    no_hashes = np.zeros(0, np.uint64)  # np.concatenate refuses an empty list
    named_hashes = np.sort(np.concatenate([no_hashes, *(files.path_hashes for files in named)]))
    remaining = iter(paths)
    unnamed: list[str] = []
    while chunk := list(itertools.islice(remaining, PART_ROWS)):
        hashes = np.array([hash_of(path) for path in chunk], np.uint64)
        unnamed += itertools.compress(chunk, ~isin_sorted(hashes, named_hashes))
    return unnamed


def _find_other_splits(manifest_paths: Sequence[Path]) -> list[Path]:
    """Returns the manifests of the dataset's other splits, such as test.jsonl beside train.jsonl."""
    splits = []
    for path in manifest_paths:
        selection = selecting.parse_split_path(path)  # "all.csv#test" selects one split, and all.csv has the others
        if selection:
            manifest_with_all_splits = selection[0]
            splits.append(manifest_with_all_splits)
    for folder in dict.fromkeys(path.parent for path in manifest_paths):
        splits += [path for path in _list_splits(folder) if _names_audio_files(path)]
    return [path for path in dict.fromkeys(splits) if path not in manifest_paths]


def _list_splits(folder: Path) -> Iterator[Path]:
    """Yields the files and folders in a folder that are named like a split."""
    if os.access(folder, os.R_OK):
        for paths in tree.find_splits_by_name(folder).values():
            yield from paths


def _names_audio_files(split: Path) -> bool:
    """Returns whether a split is a manifest, or a folder with one, and so may name audio files that lie elsewhere.

    A plain folder of audio and an archive hold their own files, so they are not worth reading.
    """
    if split.is_dir():
        return any(os.access(split / name, os.R_OK) for name in tree.FOLDER_MANIFESTS)
    return split.suffix.lower() not in tree.SHARD_SUFFIXES
