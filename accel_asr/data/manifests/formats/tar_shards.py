"""Reads tar shards as WeNet and WebDataset write them.

The files of one utterance share a stem: a1.wav has the audio, a1.txt the transcript, and a1.json any other fields. The
audio stays in the shard, and each utterance gets its byte range there.
"""

import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from accel_asr.data.manifests.fields import parse_row
from accel_asr.data.manifests.formats import jsonl
from accel_asr.data.manifests.reading import MAX_LINE_CHARACTERS, ManifestOptions, Origin, Part, ReadContext, Row
from accel_asr.data.manifests.tree import AUDIO_SUFFIXES, TRANSCRIPT_SUFFIXES
from accel_asr.data.utterance import NO_AUDIO, NO_TEXT, Fault

_MAX_TEXT_BYTES = 4 * MAX_LINE_CHARACTERS  # A character takes up to four bytes.

_Members = dict[str, tarfile.TarInfo]  # The files of one utterance, by their suffix in lower case.


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns a tar shard as one part, a chunk of rows that a worker process reads. Returns None if it is no .tar."""
    if path.suffix.lower() != ".tar":
        return None
    context.stamp_file(path)  # This makes the cached index of the rows expire when the file changes.
    return iter([Part(partial(_read_rows, path, context.options))])


def _read_rows(path: Path, options: ManifestOptions) -> Iterator[Row]:
    try:
        with tarfile.open(path, "r:") as shard:
            members_by_stem: dict[str, _Members] = {}
            for member in shard:
                if member.isdir() or Path(member.name).name.startswith("._"):  # macOS adds files named like that.
                    continue
                stem, _, extension = member.name.removeprefix("./").rpartition(".")
                suffix = f".{extension.lower()}"
                members = members_by_stem.setdefault(stem, {})
                if suffix in members:
                    yield Fault(path, 0, f"{member.name} is in the shard twice. Keys must differ.")
                else:
                    members[suffix] = member
            _check_end_of_archive(shard)
            origin = Origin(path, path.parent, options)
            for stem, members in members_by_stem.items():
                yield _parse_members(shard, stem, members, origin)
    except (tarfile.TarError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        yield Fault(path, 0, f"cannot be read as an uncompressed tar shard: {cause}.")


def _check_end_of_archive(shard: tarfile.TarFile) -> None:
    """Raises `ReadError` unless the last file that was listed is followed by the zeros that end a tar archive.

    `tarfile` takes a header that is damaged or cut off for the archive's end, and says nothing.
    """
    shard.fileobj.seek(shard.offset)
    if shard.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is damaged or cut short")


def _parse_members(shard: tarfile.TarFile, stem: str, members: _Members, origin: Origin) -> Row:
    """Returns the utterance that the files with one stem make."""
    audio = next((member for suffix, member in members.items() if suffix in AUDIO_SUFFIXES), None)
    if audio is None or not audio.isreg() or audio.issparse():  # A link or a sparse file has no plain byte range.
        return Fault(origin.manifest, 0, f"{stem} has no audio file in the shard.", NO_AUDIO)
    transcript = next((members[suffix] for suffix in TRANSCRIPT_SUFFIXES if suffix in members), None)
    if (
        origin.options.needs_text and transcript is None and ".json" not in members
    ):  # A .json file may hold the transcript instead.
        return Fault(origin.manifest, 0, f"{stem} has no .txt file in the shard.", NO_TEXT)

    values = {"key": stem}
    try:
        if ".json" in members:
            values |= jsonl.parse_object(_read_text(shard, members[".json"], "utf-8"))
        if transcript is not None:
            values["target"] = _read_text(shard, transcript, origin.options.encoding)
    except ValueError as error:
        return Fault(origin.manifest, 0, f"{stem}: {error}")
    row = parse_row(values, origin, 0, container=origin.manifest.name, span=(audio.offset_data, audio.size))
    if isinstance(row, Fault):  # A shard has no lines, so the message says which utterance it is about.
        return Fault(origin.manifest, 0, f"{stem}: {row.message}")
    return row


def _read_text(shard: tarfile.TarFile, member: tarfile.TarInfo, encoding: str) -> str:
    """Returns the content of a text file in the shard. Raises `ValueError` with a message for the user."""
    file = shard.extractfile(member) if member.isreg() and member.size <= _MAX_TEXT_BYTES else None
    if file is None:
        raise ValueError(f"{member.name} is no file of up to {_MAX_TEXT_BYTES:,} bytes.")
    try:
        return file.read().decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(f"{member.name}: {ManifestOptions(encoding=encoding).wrong_encoding_message}") from None
