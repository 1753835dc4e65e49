"""Packs a corpus into tar shards, for the `pack` command.

A shard holds three files for each utterance: its audio, its transcript (.txt) and its other fields (.json). WeNet can
read such shards too. A manifest beside them gives each utterance's byte range, so training need not scan the tars.
"""

import io
import json
import math
import re
import tarfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from accel_asr.data.audio import audio_io, sources
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests.columns import SPAN_FIELD
from accel_asr.data.sampling.left_out import LeftOut
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.data.writing import rename_reserved_fields
from accel_asr.utils import disk
from accel_asr.utils.parallel import parallel_map
from accel_asr.utils.seeding import Stream, generator
from accel_asr.utils.terminal import show_progress

MANIFEST_FILE = "manifest.jsonl"
LIST_FILE = "shards.list"
LEFT_OUT_FILE = "left-out.txt"

_SHARDS_PER_PROGRESS_LINE = 100
# An extra field with one of these names is renamed, so that it is not read back as the standard field. "offset" is not
# among them, since no offset is read for audio in a shard.
_RESERVED_FIELDS = {"source", "target", "key", "duration", "channel", "language", "speaker"}
# The formats that are copied without decoding. Each suffix has a regular expression for the file's first bytes.
_SIGNATURES = {
    ".wav": b"RIFF",
    ".flac": b"fLaC",
    ".mp3": b"ID3|\xff",
    ".ogg": b"OggS",
    ".m4a": b"....ftyp",
    ".webm": b"\x1aE",
    ".sph": b"NIST",
}
_MAX_FLAC_CHANNELS = 8
_FULL_SCALE_24_BIT = 2**23
_ONE_BYTE = 2**8  # the factor between 16-bit and 24-bit samples, and between 24-bit and 32-bit ones


class _Shard(NamedTuple):
    """A tar file to write."""

    path: Path
    rows: list[int]  # The indexes of its utterances in the corpus.


class _AudioFile(NamedTuple):
    """An utterance's audio, as it goes into a shard."""

    suffix: str
    content: bytes
    seconds: float


def pack(
    corpus: Corpus,
    faults: list[Fault],
    output_folder: Path,
    shard_size: int,
    max_left_out: float | str,
) -> str:
    """Writes the shards and their manifest to the new `output_folder`. Returns a summary for the user.

    `faults` are the rows that were left out when the corpus was read, and `shard_size` counts utterances. If more rows
    are left out than `max_left_out` (the job's `data.max_left_out`) allows, this raises `UserError` and leaves no
    folder.
    """
    all_faults = list(faults)
    left_out = LeftOut()
    for fault in faults:
        left_out.add_fault(fault)
    left_out.refuse_too_many(len(corpus), max_left_out)  # This fails early, before any audio is decoded.

    shard_count = math.ceil(len(corpus) / shard_size)
    packed_count = 0
    with disk.new_folder(output_folder) as folder, (folder / MANIFEST_FILE).open("w", encoding="utf-8") as manifest:
        paths = [folder / f"shard-{index:06}.tar" for index in range(shard_count)]
        with closing(parallel_map(partial(_write_shard, corpus), _assign_rows(corpus, paths))) as results:
            for done_count, (manifest_lines, shard_faults) in enumerate(results, 1):
                manifest.writelines(manifest_lines)
                packed_count += len(manifest_lines)
                all_faults += shard_faults
                for fault in shard_faults:
                    left_out.add_fault(fault)
                if done_count % _SHARDS_PER_PROGRESS_LINE == 0:
                    show_progress(f"{done_count:,} of {shard_count:,} shards")
        left_out.refuse_too_many(packed_count, max_left_out)  # Decoding may have found more bad rows.
        (folder / LIST_FILE).write_text("".join(f"{path.name}\n" for path in paths))
        if all_faults:
            fault_lines = "".join(f"{fault}\n" for fault in all_faults)
            (folder / LEFT_OUT_FILE).write_text(fault_lines, "utf-8", "backslashreplace")

    summary = [f"Left out, and named in {LEFT_OUT_FILE}: {line}" for line in left_out.lines()]
    manifest_path = output_folder / MANIFEST_FILE
    summary.append(f"Packed {packed_count:,} utterances into {shard_count:,} shards. Train on {manifest_path}")
    return "\n".join(summary)


def _assign_rows(corpus: Corpus, paths: list[Path]) -> Iterator[_Shard]:
    """Gives each shard a random sample of the corpus, so that batches drawn from a few shards are not biased."""
    # Sorting random numbers gives a permutation. The seed is fixed, so the same corpus always gives the same shards.
    shuffled_rows = np.argsort(generator(0, Stream.ORDER).random(len(corpus)))
    for path, rows in zip(paths, np.array_split(shuffled_rows, len(paths)), strict=True):
        # A micro-batch holds utterances of similar length. Sorting puts them close together on the disk.
        rows_by_length = rows[np.argsort(corpus.seconds[rows])]
        yield _Shard(path, rows_by_length.tolist())


def _write_shard(corpus: Corpus, shard: _Shard) -> tuple[list[str], list[Fault]]:
    """Writes one tar file. Returns its lines of the manifest, and the faults of the rows that could not be decoded."""
    manifest_lines = []
    faults = []
    with tarfile.open(shard.path, "w", format=tarfile.PAX_FORMAT) as archive:
        for row in shard.rows:
            utterance = corpus.utterances[row]
            try:
                audio = _make_audio_file(utterance)
            except audio_io.AudioError as error:
                faults.append(error.fault)
                continue
            fields = _collect_fields(utterance, audio.seconds)
            # A key may hold any character, so the files are named by row index, and the key is in the .json file.
            _add_member(archive, f"{row:09}.json", json.dumps(fields).encode())
            _add_member(archive, f"{row:09}.txt", utterance.target.encode())
            first_byte = _add_member(archive, f"{row:09}{audio.suffix}", audio.content)
            manifest_row = {
                "key": utterance.key,
                "source": shard.path.name,
                SPAN_FIELD: [first_byte, len(audio.content)],
                "target": utterance.target,
                **fields,
            }
            # UTF-8 cannot hold a lone surrogate, as from an undecodable file name. This round trip escapes it.
            line = json.dumps(manifest_row, ensure_ascii=False).encode(errors="backslashreplace").decode()
            manifest_lines.append(line + "\n")
    return manifest_lines, faults


def _add_member(archive: tarfile.TarFile, name: str, content: bytes) -> int:
    """Appends a file to the archive. Returns the position of the content's first byte."""
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))
    # `archive.offset` is now just past the content, which tar pads to whole blocks.
    padded_size = math.ceil(len(content) / tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
    return archive.offset - padded_size


def _collect_fields(utterance: Utterance, seconds: float) -> dict[str, Any]:
    """Returns the content of the utterance's .json file: all fields except the audio and the transcript."""
    standard = {"key": utterance.key, "duration": seconds, "language": utterance.language, "speaker": utterance.speaker}
    fields = {name: value for name, value in standard.items() if value is not None}
    return fields | rename_reserved_fields(utterance.extra, _RESERVED_FIELDS)


def _make_audio_file(utterance: Utterance) -> _AudioFile:
    """Copies a whole file of a common format as it is. Any other audio is encoded again, without loss."""
    samples, rate = audio_io.decode(utterance)  # Also for a file that is copied, so that damage is found.
    if utterance.offset is None and utterance.channel is None:  # The utterance is the whole file.
        with sources.open_bytes(utterance) as file:
            content = file.read()
        for suffix, signature in _SIGNATURES.items():
            if re.match(signature, content, re.DOTALL):
                return _AudioFile(suffix, content, audio_io.measure(utterance).seconds)
    return _encode_losslessly(samples, rate)


def _encode_losslessly(samples: np.ndarray, rate: int) -> _AudioFile:
    """Encodes float samples of shape (frames, channels) as FLAC if it can hold them exactly, else as float WAV."""
    seconds = len(samples) / rate
    file = io.BytesIO()
    # On this scale, audio that was stored with 24 bits is whole numbers, and audio with 16 bits is multiples of 256.
    samples_24_bit = samples.astype(np.float64) * _FULL_SCALE_24_BIT
    if not _fits_flac(samples_24_bit):
        soundfile.write(file, samples, rate, "FLOAT", format="WAV")
        return _AudioFile(".wav", file.getvalue(), seconds)
    uses_lowest_byte = (samples_24_bit % _ONE_BYTE).any()
    subtype = "PCM_24" if uses_lowest_byte else "PCM_16"
    # libsndfile takes 32-bit integers, and keeps their highest bits.
    soundfile.write(file, (samples_24_bit * _ONE_BYTE).astype(np.int32), rate, subtype, format="FLAC")
    return _AudioFile(".flac", file.getvalue(), seconds)


def _fits_flac(samples_24_bit: np.ndarray) -> bool:
    """Returns whether the scaled samples are all 24-bit integers, in no more channels than FLAC has."""
    if len(samples_24_bit) == 0 or samples_24_bit.shape[1] > _MAX_FLAC_CHANNELS:
        return False
    if (samples_24_bit % 1).any():
        return False
    return bool(-_FULL_SCALE_24_BIT <= samples_24_bit.min() <= samples_24_bit.max() < _FULL_SCALE_24_BIT)
