"""Writes utterances as a JSON Lines manifest in accel-asr's own format.

The paths in it are absolute, so it reads the same from any folder. The rows come from indexes. An index is the cache on
disk of a manifest's parsed rows, and also holds each row's measured length.
"""

import io
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from accel_asr.data.audio import sources
from accel_asr.data.audio.lengths import has_wrong_duration
from accel_asr.data.index.hashes import hash_of, isin_sorted
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.columns import SPAN_FIELD, normalize_name
from accel_asr.data.utterance import Utterance

# The format's standard fields. An extra field with such a name is renamed, so that it is not mistaken for one.
_NATIVE_FIELDS = {"source", "target", "key", "offset", "duration", "channel", "language", "speaker"}

Fields = dict[str, Any]


class AudioCopies:
    """Saves audio that has no file of its own, such as a shell command's output, so that a manifest can name it.

    `len` of this object is the number of files that it has written.
    """

    def __init__(self, folder: Path, open_folder: Callable[[], Path]) -> None:
        """`folder` is where the copies will be in the end.

        `open_folder` is called once, before the first copy, so that no folder is made if none is needed. It returns
        the temporary folder to write in, which the caller later renames to `folder`.
        """
        self._folder = folder
        self._open_folder = open_folder
        self._temporary_folder: Path | None = None
        self._file_names: dict[object, str] = {}  # The name of each copy, by its recording's root, source and span.

    def __len__(self) -> int:
        return len(self._file_names)

    def copy(self, utterance: Utterance) -> Path:
        """Copies the utterance's whole recording, unless that is done already. Returns the copy's final path."""
        recording = (utterance.root, utterance.source, utterance.span)
        if recording not in self._file_names:
            if self._temporary_folder is None:
                self._temporary_folder = self._open_folder()
            with sources.open_bytes(utterance) as file:
                content = file.read()
            file_name = f"{len(self):08}{_guess_suffix(content)}"
            self._file_names[recording] = file_name
            (self._temporary_folder / file_name).write_bytes(content)
        return self._folder / self._file_names[recording]


def _guess_suffix(content: bytes) -> str:
    """Returns a file suffix for the audio. It only helps people, since audio is decoded by its content."""
    try:
        return f".{soundfile.info(io.BytesIO(content)).format.lower()}"
    except soundfile.LibsndfileError:
        return ".audio"


def format_manifest_lines(rows: Rows, copies: AudioCopies, only_ascii: bool) -> Iterator[bytes]:
    """Yields one line of JSON for each of the rows.

    With `only_ascii`, all other characters are escaped, so that the line reads rightly under any single-byte
    `data.encoding`.
    """
    index_folders = {index.folder for index in rows.indexes}
    keys = _UniqueKeys(rows)
    for utterance, seconds in zip(rows, map(float, rows.column("seconds")), strict=True):
        row = replace(utterance, key=keys.make_unique(utterance.key))
        yield format_json_line(to_fields(row, seconds, copies, index_folders), only_ascii)


def to_fields(utterance: Utterance, seconds: float, copies: AudioCopies, index_folders: Collection[Path]) -> Fields:
    """Returns the fields of an utterance that lasts `seconds`. Audio inside one of the `index_folders` is copied."""
    audio: Fields
    if _needs_copy(utterance, index_folders):
        audio = {"source": str(copies.copy(utterance))}
    else:
        audio = {"source": str(utterance.path.absolute()), SPAN_FIELD: utterance.span}
    fields = {
        "key": utterance.key,
        **audio,
        "target": utterance.target,
        "offset": utterance.offset,
        "duration": _choose_duration(utterance, seconds),
        "channel": utterance.channel,
        "language": utterance.language,
        "speaker": utterance.speaker,
    }
    row = {name: value for name, value in fields.items() if value is not None}
    return row | rename_reserved_fields(utterance.extra, _NATIVE_FIELDS)


def format_json_line(fields: Fields, only_ascii: bool = False) -> bytes:
    return json.dumps(fields, ensure_ascii=only_ascii).encode(errors="backslashreplace") + b"\n"


def rename_reserved_fields(extra: Mapping[str, Any], reserved: Collection[str]) -> dict[str, Any]:
    """Returns a row's extra fields, with "original_" before each name that a reader would take for a reserved one."""
    return {f"original_{name}" if normalize_name(name) in reserved else name: value for name, value in extra.items()}


def _needs_copy(utterance: Utterance, index_folders: Collection[Path]) -> bool:
    """Returns whether a manifest cannot point at the utterance's audio where it is."""
    # Audio from a Parquet file was extracted into the index's folder, which is only a cache.
    is_in_cache = utterance.root in index_folders
    # A row that gives a byte range is read whole, so it cannot give an offset too.
    is_segment_in_shard = utterance.span is not None and utterance.offset is not None
    return utterance.is_command or is_in_cache or is_segment_in_shard


def _choose_duration(utterance: Utterance, measured_seconds: float) -> float | None:
    """Returns the "duration" to write, which is normally the measured length.

    In a row with an offset, the duration decides where the audio is cut. Such a row keeps its stated duration, even
    None, so that the new manifest gives exactly the same samples. Only a duration that the audio contradicts is
    replaced.
    """
    if utterance.offset is not None and not has_wrong_duration(utterance, measured_seconds):
        return utterance.duration
    return round(measured_seconds, 6)


class _UniqueKeys:
    """Numbers the keys that repeat: "a", "a#2", "a#3".

    Rows of different manifests may share a key, and so may rows whose key was made from a file's name.
    """

    def __init__(self, rows: Rows) -> None:
        # The index's "key" column holds each key's hash.
        self._sorted_hashes, counts = np.unique(rows.column("key"), return_counts=True)
        self._repeated_hashes = set(self._sorted_hashes[counts > 1].tolist())
        self._uses: Counter[str] = Counter()

    def make_unique(self, key: str) -> str:
        """Returns the key itself at its first use, and afterwards a numbered form of it that no other row has."""
        # The first test only spares the hashing when no key repeats.
        if not self._repeated_hashes or hash_of(key) not in self._repeated_hashes:
            return key
        self._uses[key] += 1
        if self._uses[key] == 1:
            return key
        numbered_key = f"{key}#{self._uses[key]}"
        is_taken = isin_sorted(np.array([hash_of(numbered_key)], np.uint64), self._sorted_hashes)[0]
        return self.make_unique(key) if is_taken else numbered_key  # Calling again tries the next number.
