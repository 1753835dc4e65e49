"""Writes utterances as a native JSON Lines manifest. Its paths are absolute, so it reads the same from any folder."""

import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from accel_asr.data.audio import sources
from accel_asr.data.audio.lengths import is_misdeclared
from accel_asr.data.index.building import hash_of
from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.manifest_index import isin_sorted
from accel_asr.data.manifests.columns import SPAN, normalized_name
from accel_asr.data.utterance import Utterance

_NATIVE_NAMES = {"source", "target", "key", "offset", "duration", "channel", "language", "speaker"}


class AudioCopies:
    """Files for the audio that has none: what a shell command writes, and what a Parquet file holds."""

    def __init__(self, folder: Path, open_folder: Callable[[], Path]) -> None:
        """`open_folder` is called before the first copy. It gives a temporary folder that will become `folder`."""
        self._folder, self._open_folder = folder, open_folder
        self._temporary: Path | None = None
        self._names: dict[object, str] = {}

    def __len__(self) -> int:
        return len(self._names)

    def path_of(self, utterance: Utterance) -> Path:
        """The segments of one recording share its copy."""
        recording = utterance.root, utterance.source, utterance.span
        if recording not in self._names:
            self._temporary = self._temporary or self._open_folder()
            with sources.opened(utterance) as file:
                content = file.read()
            self._names[recording] = f"{len(self):08}{_suffix(content)}"
            (self._temporary / self._names[recording]).write_bytes(content)
        return self._folder / self._names[recording]


def _suffix(content: bytes) -> str:
    """It is only for people: audio is decoded by its content."""
    try:
        return f".{soundfile.info(io.BytesIO(content)).format.lower()}"
    except soundfile.LibsndfileError:
        return ".audio"


def manifest_lines(rows: Rows, copies: AudioCopies, only_ascii: bool) -> Iterator[bytes]:
    """With `only_ascii`, other characters are escaped, so that any `data.encoding` of one byte reads them rightly."""
    index_folders = {index.folder for index in rows.indexes}
    keys = _UniqueKeys(rows)
    for utterance, seconds in zip(rows, map(float, rows.column("seconds")), strict=True):
        is_part_of_a_member = utterance.span is not None and utterance.offset is not None  # a span takes no times
        if utterance.is_command or utterance.root in index_folders or is_part_of_a_member:
            audio: dict[str, Any] = {"source": str(copies.path_of(utterance))}
        else:
            audio = {"source": str(utterance.path.absolute()), SPAN: utterance.span}
        fields = {
            "key": keys.unique(utterance.key),
            **audio,
            "target": utterance.target,
            "offset": utterance.offset,
            "duration": _duration(utterance, seconds),
            "channel": utterance.channel,
            "language": utterance.language,
            "speaker": utterance.speaker,
        }
        row = {name: value for name, value in fields.items() if value is not None}
        for name, value in utterance.extra.items():
            row[f"original_{name}" if normalized_name(name) in _NATIVE_NAMES else name] = value
        yield json.dumps(row, ensure_ascii=only_ascii).encode(errors="backslashreplace") + b"\n"


def _duration(utterance: Utterance, seconds: float) -> float | None:
    """A segment keeps its own, so that the same samples are read. A wrong one is corrected."""
    if utterance.offset is not None and not is_misdeclared(utterance, seconds):
        return utterance.duration
    return round(seconds, 6)


class _UniqueKeys:
    """Rows of several manifests may share a key, and so may those that got theirs from a file's name."""

    def __init__(self, rows: Rows) -> None:
        self._hashes, counts = np.unique(rows.column("key"), return_counts=True)
        self._repeated = set(self._hashes[counts > 1].tolist())
        self._uses = Counter[str]()

    def unique(self, key: str) -> str:
        if not self._repeated or hash_of(key) not in self._repeated:
            return key
        self._uses[key] += 1
        if self._uses[key] == 1:
            return key
        numbered = f"{key}#{self._uses[key]}"
        is_taken = isin_sorted(np.array([hash_of(numbered)], np.uint64), self._hashes)[0]
        return self.unique(key) if is_taken else numbered
