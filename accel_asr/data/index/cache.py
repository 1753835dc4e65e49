"""Finds the index of a manifest in the cache folder, or builds it there. An index is the parsed form of a manifest.

Each index is a folder named `index-KEY-SUFFIX`. The key is a hash of the manifest's path and of the options that it is
read with, and the suffix is random. An index is never changed: when the data changes, a new one is built under the same
key, so a running job can go on reading the old one. Outdated and long unused indexes are deleted, unless they are open.

An index has one row for each usable utterance, and a fault for each line of the manifest that gave no row.
"""

import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from dataclasses import astuple, replace
from pathlib import Path

from accel_asr import __version__
from accel_asr.data import manifests
from accel_asr.data.index.building import IndexSource, ProgressCallback, build_index
from accel_asr.data.index.freshness import is_valid_for_new_run, is_valid_for_resume
from accel_asr.data.index.manifest_index import ROWS_FILE, VERSION, Index
from accel_asr.data.index.untimed_rows import untimed_rows
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import CUES_STAMP, ManifestOptions
from accel_asr.data.utterance import DataError, Fault
from accel_asr.errors import UserError, reason
from accel_asr.utils import disk

logger = logging.getLogger(__name__)

_KEY_LENGTH = 24
_SUFFIX_LENGTH = 8
_INDEX_FOLDER_NAME = re.compile(f"index-[0-9a-f]{{{_KEY_LENGTH}}}-[0-9a-f]{{{_SUFFIX_LENGTH}}}")
_MAX_UNUSED_SECONDS = 30 * 24 * 3600


def cache_folder(cache_dir: Path | None) -> Path:
    """Creates and returns the cache folder: `cache_dir`, or else the default. Raises `UserError` if it is read-only."""
    folder = cache_dir or disk.default_cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise UserError(f"Cannot keep indexes in {folder}: {reason(error)}. Set data.cache_dir to another.") from None
    return folder


def open_index(
    path: Path, options: ManifestOptions, trust: bool, cache: Path, report_progress: ProgressCallback
) -> Index:
    """Returns an index that matches the manifest and its audio as they are now, and builds one if there is none.

    `trust` is `data.trust_duration`. Raises `DataError` if the manifest must be fixed before it can be used.
    """
    return open_index_for_run(IndexSource(path, options, trust), cache, report_progress, used_names=())


def open_index_for_run(
    source: IndexSource, cache: Path, report_progress: ProgressCallback, used_names: Collection[str]
) -> Index:
    """Works like `open_index`, but prefers the indexes that a resumed run used before. `used_names` has their folders.

    The run keeps such an index even if audio files have come or gone since. A new index would have other rows, and the
    run could not continue its order of batches.
    """
    key = _compute_key(source)
    with disk.lock(cache / f"index-{key}.lock"):
        folders = list(cache.glob(f"index-{key}-*"))
        # The indexes that this run has used are tried first, and otherwise the most recently opened one is.
        folders.sort(key=lambda folder: (folder.name in used_names, folder.stat().st_mtime))
        for folder in reversed(folders):
            index = _reuse_or_delete(folder, source.options, is_resume=folder.name in used_names)
            if index is not None:
                logger.debug("Using the index %s for %s", folder, source.path)
                return index

        _delete_long_unused(cache)
        folder = cache / _make_folder_name(key)
        logger.debug("Building the index %s for %s", folder, source.path)
        try:
            index = build_index(source, folder, report_progress)
            _raise_if_unusable(index)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return index


@contextlib.contextmanager
def scratch_index(
    path: Path, options: ManifestOptions, cache: Path, report_progress: ProgressCallback
) -> Iterator[Index]:
    """Builds a temporary index for `check`, which measures every row and records every fault without raising it."""
    source = IndexSource(path, options, trust_duration=False)
    # No run may reuse this index, so its key is reversed. The name still matches `_INDEX_FOLDER_NAME`, so if this
    # process is killed, `_delete_long_unused` removes the folder in time.
    folder = cache / _make_folder_name(_compute_key(source)[::-1])
    try:
        yield build_index(source, folder, report_progress, collect_all_faults=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def open_existing(folder: Path, options: ManifestOptions) -> Index | None:
    """Opens the index in a folder and marks it as recently used. Returns None if it is absent or incomplete."""
    try:
        with disk.if_supported():
            os.utime(folder)
        return Index(folder, options.allow_pipes)
    except (OSError, ValueError, RecursionError) as error:
        logger.debug("Cannot open the index %s: %s", folder, error)
        return None


def _compute_key(source: IndexSource) -> str:
    """Returns the key in the name of an index's folder.

    A run stores the names of its indexes, and finds them again on a resume only if the key comes out the same. The key
    includes the package's version, so each release builds its own indexes.

    Neighbouring cues (timed lines of subtitles) are joined into one row, within limits such as a maximum length. The
    key omits those limits, so that data without cues is not indexed again when a limit changes. An index that did join
    cues stores the limits in its metadata, under `CUES_STAMP`, and `_reuse_or_delete` compares them.
    """
    joining = source.options.joining
    with_default_limits = Joining(joining.which, finds_speech=joining.finds_speech)
    options = replace(source.options, joining=with_default_limits)
    description = ascii([VERSION, __version__, source.path, astuple(options), source.trust_duration])
    return hashlib.sha256(description.encode()).hexdigest()[:_KEY_LENGTH]


def _make_folder_name(key: str) -> str:
    return f"index-{key}-{uuid.uuid4().hex[:_SUFFIX_LENGTH]}"


def _reuse_or_delete(folder: Path, options: ManifestOptions, is_resume: bool) -> Index | None:
    """Returns the index in a folder if this run can use it, or else None. If no run can, it deletes the folder."""
    index = open_existing(folder, options)
    if index is None:
        _delete_unless_open(folder)
        return None

    # `stamps` maps each of the manifest's files to a text that changes whenever the file does. The entry CUES_STAMP is
    # the exception: it holds the options with which subtitle cues were joined into rows, and is absent if none were.
    file_stamps = dict(index.about.stamps)
    indexed_joining = file_stamps.pop(CUES_STAMP, None)
    if indexed_joining is not None and indexed_joining != repr(options.joining):
        logger.debug("Passing over the index %s, which joined cues with another job's limits", folder)
        return None

    has_manifest_changed = any(manifests.compute_stamp(name) != stamp for name, stamp in file_stamps.items())
    if has_manifest_changed or not index.is_intact():
        logger.debug("Dropping the index %s: %s", folder, "its manifest changed" if has_manifest_changed else "damaged")
        del index  # releases this process's own lock, which would prevent the deletion
        _delete_unless_open(folder)
        return None

    is_valid = is_valid_for_resume(index) if is_resume else is_valid_for_new_run(index)
    if not is_valid:
        # The folder stays, because a stopped run may still resume with it.
        logger.debug("Passing over the index %s, because the audio has changed", folder)
        return None
    return index


def _raise_if_unusable(index: Index) -> None:
    """Raises `DataError` if a new index has repeated utterance keys, segments without their times, or no rows at all.

    Each of the loops below raises the first fault that it finds.
    """
    for _, fault in itertools.chain(index.repeated_keys(), untimed_rows(index)):
        raise DataError(fault)
    if not len(index):
        for fault, _ in index.faults():
            raise DataError(fault)
        raise DataError(Fault(Path(index.about.manifest), 0, "the manifest has no utterances."))


def _delete_unless_open(folder: Path) -> None:
    """Deletes an index, unless a process has it open. An open `Index` holds a shared lock on its rows file."""
    with contextlib.suppress(BlockingIOError), contextlib.ExitStack() as stack:
        # An index without that file, or on a file system without locks, is deleted without the lock.
        with contextlib.suppress(FileNotFoundError), disk.if_supported():
            rows_file = stack.enter_context((folder / ROWS_FILE).open("r+b"))
            fcntl.flock(rows_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)


def _delete_long_unused(cache: Path) -> None:
    """Deletes the indexes that were not opened for 30 days. Anything else in the cache folder is left alone."""
    for folder in cache.iterdir():
        with contextlib.suppress(OSError):
            if _INDEX_FOLDER_NAME.fullmatch(folder.name) and folder.stat().st_mtime < time.time() - _MAX_UNUSED_SECONDS:
                _delete_unless_open(folder)
