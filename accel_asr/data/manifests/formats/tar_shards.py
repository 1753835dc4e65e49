"""Tar shards as WeNet and WebDataset write them: an utterance's files share a name. The audio stays in the shard."""

import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from accel_asr.data.manifests.fields import row_of
from accel_asr.data.manifests.formats import jsonl
from accel_asr.data.manifests.reading import MAX_LINE_CHARACTERS, ManifestOptions, Origin, Part, Reading, Row
from accel_asr.data.manifests.tree import AUDIO_SUFFIXES, TEXT_SUFFIXES
from accel_asr.data.utterance import NO_AUDIO, NO_TEXT, Fault

Members = dict[str, tarfile.TarInfo]  # by suffix


def read(path: Path, reading: Reading) -> Iterator[Part]:
    reading.has(path)
    yield Part(partial(_rows, path, reading.options))


def _rows(path: Path, options: ManifestOptions) -> Iterator[Row]:
    try:
        with tarfile.open(path, "r:") as shard:
            utterances: dict[str, Members] = {}
            for member in shard:
                stem, _, suffix = member.name.removeprefix("./").rpartition(".")
                if member.isdir() or Path(member.name).name.startswith("._"):
                    continue
                if utterances.setdefault(stem, {}).setdefault(f".{suffix.lower()}", member) is not member:
                    yield Fault(path, 0, f"{member.name} is in the shard twice. Keys must differ.")
            # tarfile takes a header that is damaged or cut off for the shard's end, which is two blocks of zeros.
            shard.fileobj.seek(shard.offset)
            if shard.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is damaged or cut short")
            origin = Origin(path, path.parent, options)
            yield from (_row(shard, stem, members, origin) for stem, members in utterances.items())
    except (tarfile.TarError, OSError) as error:
        yield Fault(path, 0, f"cannot be read as an uncompressed tar shard: {getattr(error, 'strerror', 0) or error}.")


def _row(shard: tarfile.TarFile, stem: str, members: Members, origin: Origin) -> Row:
    audio = next((member for suffix, member in members.items() if suffix in AUDIO_SUFFIXES), None)
    if audio is None or not audio.isreg() or audio.issparse():
        return Fault(origin.manifest, 0, f"{stem} has no audio file in the shard.", NO_AUDIO)
    if members.keys().isdisjoint([*TEXT_SUFFIXES, ".json"]):
        return Fault(origin.manifest, 0, f"{stem} has no .txt file in the shard.", NO_TEXT)
    try:
        values = {"key": stem, **(jsonl.parse(_text(shard, members[".json"], "utf-8")) if ".json" in members else {})}
        if text := next((members[suffix] for suffix in TEXT_SUFFIXES if suffix in members), None):
            values["target"] = _text(shard, text, origin.options.encoding)
        row = row_of(values, origin, 0, (origin.manifest.name, audio.offset_data, audio.size))
    except ValueError as error:
        row = Fault(origin.manifest, 0, str(error))
    return Fault(origin.manifest, 0, f"{stem}: {row.message}") if isinstance(row, Fault) else row


def _text(shard: tarfile.TarFile, member: tarfile.TarInfo, encoding: str) -> str:
    if member.size > 4 * MAX_LINE_CHARACTERS or not member.isreg() or (file := shard.extractfile(member)) is None:
        raise ValueError(f"{member.name} is no file of up to {4 * MAX_LINE_CHARACTERS:,} bytes.")
    try:
        return file.read().decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(f"{member.name}: {ManifestOptions(encoding=encoding).wrong_encoding}") from None
