"""The cache of indexes. An index is never changed: other data gets another, and those that nobody uses are cleared."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from dataclasses import astuple, replace
from pathlib import Path

from accel_asr import __version__
from accel_asr.data import manifests as formats
from accel_asr.data.audio import sources
from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.lengths import lengths_of, measured
from accel_asr.data.index.building import ALWAYS_MEASURED, Say, build_index
from accel_asr.data.index.manifest_index import ROWS_FILE, VERSION, Index
from accel_asr.data.index.untimed_rows import untimed_rows
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import CUES_STAMP, ManifestOptions
from accel_asr.data.utterance import DataError, Fault, Utterance
from accel_asr.errors import UserError, reason
from accel_asr.utils import disk

_ENTRY = re.compile(r"index-[0-9a-f]{24}-[0-9a-f]{8}")
_UNUSED_SECONDS = 30 * 24 * 3600
_SPOT_CHECKS = 500


def cache_folder(chosen: Path | None) -> Path:
    folder = chosen or disk.default_cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise UserError(f"Cannot keep indexes in {folder}: {reason(error)}. Set data.cache_dir to another.") from None
    return folder


@contextlib.contextmanager
def scratch_index(path: Path, options: ManifestOptions, cache: Path, say: Say) -> Iterator[Index]:
    """With every row measured, and every fault."""
    folder = cache / _new_entry(_name(path, options, False)[::-1])
    try:
        yield build_index(path, options, False, folder, say, go_on=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _name(path: Path, options: ManifestOptions, trust: bool) -> str:
    """Without the sizes of windows, so that data with no cues is not indexed again when those change."""
    chosen = replace(options, joining=Joining(options.joining.which, finds_speech=options.joining.finds_speech))
    return hashlib.sha256(ascii([VERSION, __version__, path, astuple(chosen), trust]).encode()).hexdigest()[:24]


def _new_entry(name: str) -> str:
    return f"index-{name}-{uuid.uuid4().hex[:8]}"


def existing(folder: Path, options: ManifestOptions) -> Index | None:
    try:
        with disk.if_supported():
            os.utime(folder)
        return Index(folder, options.allow_pipes)
    except (OSError, ValueError, RecursionError):
        return None


def open_index(
    path: Path, options: ManifestOptions, trust: bool, cache: Path, say: Say, used: Collection[str] = ()
) -> Index:
    """A run goes on with the index that it has `used`, so that a file that comes or goes does not change its plan."""
    name = _name(path, options, trust)
    with disk.lock(cache / f"index-{name}.lock"):
        entries = sorted(cache.glob(f"index-{name}-*"), key=lambda one: (one.name in used, one.stat().st_mtime))
        for folder in reversed(entries):
            index = existing(folder, options)
            stamps = {} if index is None else dict(index.about.stamps)
            if stamps.pop(CUES_STAMP, repr(options.joining)) != repr(options.joining):
                continue  # another job's windows
            is_outdated = any(formats.current_stamp(one) != was for one, was in stamps.items())
            if index is None or is_outdated or not index.is_intact():
                del index
                _clear(folder)
            elif _can_go_on(index) if folder.name in used else _still_holds(index):
                return index
        _clear_unused(cache)
        folder = cache / _new_entry(name)
        try:
            return _sound(build_index(path, options, trust, folder, say))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def _sound(index: Index) -> Index:
    for _, fault in itertools.chain(index.repeated_keys(), untimed_rows(index)):
        raise DataError(fault)
    if not len(index):
        nothing = Fault(Path(index.about.manifest), 0, "the manifest has no utterances.")
        raise DataError(next((fault for fault, _ in index.faults()), nothing))
    return index


def _spot_checked(index: Index) -> dict[int, Utterance]:
    step = 1 if len(index) <= ALWAYS_MEASURED else len(index) // _SPOT_CHECKS
    return {row: utterance for row in range(0, len(index), step) if not (utterance := index.row(row)).is_command}


def _is_as_indexed(index: Index, rows: dict[int, Utterance]) -> Iterator[bool | None]:
    """For each row's audio. None where the file cannot be read."""
    seconds, rates, fingerprints = (index.columns[name] for name in ("seconds", "rate", "fingerprint"))
    lengths = lengths_of(list(rows.values()), False, with_fingerprints=True)
    for (row, utterance), now in zip(rows.items(), lengths, strict=True):
        if not isinstance(now, AudioInfo):
            # A recording that can be read, but no longer holds the segment, is another recording.
            whole = measured(replace(utterance, offset=None, channel=None), limit=False)
            yield False if isinstance(whole, AudioInfo) else None
        elif fingerprints[row] and not now.fingerprint:
            yield None
        else:
            yield (now.seconds == seconds[row] or not rates[row]) and fingerprints.item(row) in (0, now.fingerprint)


def _can_go_on(index: Index) -> bool:
    """Whether no audio was replaced. Where all of it is gone, as on a disk that is not mounted, indexing says so."""
    rows, stamps = _spot_checked(index), index.columns["stamp"]
    if rows and not any(utterance.path.exists() for utterance in rows.values()):
        return False
    touched = {row: one for row, one in rows.items() if not stamps[row] or stamps.item(row) != sources.stamp(one)}
    for utterance, is_same in zip(touched.values(), _is_as_indexed(index, touched), strict=True):
        is_own_copy = utterance.root == index.folder  # of the audio in a Parquet file
        if not is_same and (is_same is not None or is_own_copy):
            return False
    return True


def _still_holds(index: Index) -> bool:
    """Whether no audio was mended, removed or changed since, as far as a look at some of it tells."""
    faulty = list(itertools.islice((one for _, one in index.faults() if one), ALWAYS_MEASURED))
    if any(isinstance(length, AudioInfo) for length in lengths_of(faulty, False)):
        return False
    rows, stamps = _spot_checked(index), index.columns["stamp"]
    if any(stamps.item(row) not in (0, sources.stamp(utterance)) for row, utterance in rows.items()):
        return False
    return all(_is_as_indexed(index, {row: utterance for row, utterance in rows.items() if not stamps[row]}))


def _clear(folder: Path) -> None:
    """Unless a process has it open."""
    with contextlib.suppress(BlockingIOError), contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError), disk.if_supported():
            fcntl.flock(stack.enter_context((folder / ROWS_FILE).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)


def _clear_unused(cache: Path) -> None:
    for folder in cache.iterdir():
        with contextlib.suppress(OSError):
            if _ENTRY.fullmatch(folder.name) and folder.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                _clear(folder)
