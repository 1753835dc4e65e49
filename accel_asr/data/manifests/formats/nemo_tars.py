"""NeMo's tarred data sets: the manifest names members of `audio_0.tar` and so on. The audio stays in the tars."""

import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from accel_asr.data.manifests.formats import jsonl
from accel_asr.data.manifests.reading import Origin, Part, Reading, Row, by_characters, in_parts
from accel_asr.data.utterance import NO_AUDIO, Utterance

_SHARD = "shard_id"
_LATER_SEGMENT = re.compile(r"-sub\d+$")  # a file is stored once, and its further rows get this after its stem

Shards = dict[str, tuple[Path, str]]  # by their id: the tar, and its stamp


def find_shards(path: Path, reading: Reading) -> Shards:
    """Empty unless this is such a manifest. Those in `sharded_manifests/` have their tars one folder up."""
    start, root = reading.start(path), reading.origin(path).root
    names_shards = f'"{_SHARD}"' in start
    if not names_shards and not ('"audio_filepath"' in start and reading.has(root / "audio_0.tar")):
        return {}
    for folder in (root, path.absolute().parent.parent):
        reading.has(folder / "audio_0.tar")
        if tars := [tar for tar in sorted(folder.glob("audio_*.tar")) if reading.has(tar)]:
            return {tar.stem.removeprefix("audio_"): (tar, reading.stamps[str(tar)]) for tar in tars}
    return {}


def read(path: Path, reading: Reading, shards: Shards) -> Iterator[Part]:
    return in_parts(jsonl.entries(path, reading), partial(_rows, reading.origin(path, True), shards), by_characters)


def _rows(origin: Origin, shards: Shards, entry: tuple[int, str]) -> Iterable[Row]:
    return [_in_its_tar(row, shards) if isinstance(row, Utterance) else row for row in jsonl.rows(origin, entry)]


def _in_its_tar(row: Utterance, shards: Shards) -> Row:
    if os.path.exists(row.path):  # noqa: PTH110 - the tars may have been unpacked
        return row
    extra = dict(row.extra)
    shard = extra.pop(_SHARD, None)
    if shard is not None and str(shard) not in shards:
        return row.fault(f"should be in audio_{shard}.tar, which does not exist.", NO_AUDIO)
    stem = row.source.rpartition(".")[0]  # NeMo may store the audio in another codec than the row's name says
    for tar, stamp in shards.values() if shard is None else [shards[str(shard)]]:
        try:
            members = _members(tar, stamp)
        except (tarfile.TarError, OSError) as error:
            return row.fault(f"needs {tar.name}, which cannot be read as an uncompressed tar: {error}.")
        if span := members.get(row.source) or members.get(stem) or members.get(_LATER_SEGMENT.sub("", stem)):
            return replace(row, source=tar.name, root=tar.parent, span=span, extra=extra)
    return row.fault(f"is not in audio_{'*' if shard is None else shard}.tar.", NO_AUDIO)


@lru_cache(maxsize=4096)
def _members(tar: Path, stamp: str) -> dict[str, tuple[int, int]]:
    """The first byte and the size of each file, by its name and by its stem."""
    with tarfile.open(tar, "r:") as archive:
        files = [member for member in archive if member.isreg() and not member.issparse()]
    spans = {member.name.removeprefix("./"): (member.offset_data, member.size) for member in files}
    return {name.rpartition(".")[0]: span for name, span in spans.items()} | spans
