"""`pack`: tar shards that WeNet can read too, and a manifest that points into them."""

import io
import json
import math
import re
import tarfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from accel_asr.data.audio import audio_io, sources
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests.columns import SPAN, normalized_name
from accel_asr.data.sampling.selection import LeftOut
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils import disk
from accel_asr.utils.parallel import parallel_map
from accel_asr.utils.seeding import Stream, generator

MANIFEST_FILE, LIST_FILE, LEFT_OUT_FILE = "manifest.jsonl", "shards.list", "left-out.txt"

_OWN_NAMES = {"source", "target", "key", "duration", "channel", "language", "speaker"}
_SIGNATURES = {
    ".wav": b"RIFF",
    ".flac": b"fLaC",
    ".mp3": b"ID3|\xff",
    ".ogg": b"OggS",
    ".m4a": b"....ftyp",
    ".webm": b"\x1aE",
    ".sph": b"NIST",
}

Shard = tuple[Path, list[int]]


def pack(
    corpus: Corpus, faults: list[Fault], target: Path, size: int, limit: float | str, say: Callable[[str], None]
) -> str:
    """Returns what was done, in words. Each shard is a random sample, so that any few make a fair micro-batch."""
    order = np.argsort(generator(0, Stream.ORDER).random(len(corpus)))
    count, left_out, packed = math.ceil(len(corpus) / size), LeftOut(), 0
    for fault in faults:
        left_out.add_fault(fault)
    left_out.refuse_too_many(len(corpus), limit)
    with disk.new_folder(target) as folder, (folder / MANIFEST_FILE).open("w", encoding="utf-8") as manifest:
        paths = [folder / f"shard-{number:06}.tar" for number in range(count)]
        # Sorted by length, the utterances of a micro-batch lie close together.
        samples = (rows[np.argsort(corpus.seconds[rows])].tolist() for rows in np.array_split(order, count))
        with closing(parallel_map(partial(_write_shard, corpus), zip(paths, samples, strict=True))) as shards:
            for number, (lines, failures) in enumerate(shards, 1):
                manifest.writelines(lines)
                packed, faults = packed + len(lines), faults + failures
                for fault in failures:
                    left_out.add_fault(fault)
                if number % 100 == 0:
                    say(f"{number:,} of {count:,} shards")
        left_out.refuse_too_many(packed, limit)
        (folder / LIST_FILE).write_text("".join(f"{path.name}\n" for path in paths))
        if faults:
            (folder / LEFT_OUT_FILE).write_text("".join(f"{one}\n" for one in faults), "utf-8", "backslashreplace")
    lines = [f"Left out, and named in {LEFT_OUT_FILE}: {line}" for line in left_out.lines()]
    return "\n".join([*lines, f"Packed {packed:,} utterances into {count:,} shards. Train on {target / MANIFEST_FILE}"])


def _write_shard(corpus: Corpus, shard: Shard) -> tuple[list[str], list[Fault]]:
    (path, rows), lines, failures = shard, [], []
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for row in rows:
            utterance = corpus.utterances[row]
            try:
                suffix, content, seconds = _audio_file(utterance)
            except audio_io.AudioError as error:
                failures.append(error.fault)
                continue
            fields = _fields(utterance, seconds)
            # Keys may hold anything, so they are in the .json file, not in the names.
            _add(archive, f"{row:09}.json", json.dumps(fields).encode())
            _add(archive, f"{row:09}.txt", utterance.target.encode())
            span = [_add(archive, f"{row:09}{suffix}", content), len(content)]
            line = {"key": utterance.key, "source": path.name, SPAN: span, "target": utterance.target, **fields}
            lines.append(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n")
    return lines, failures


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> int:
    """Returns where the content starts."""
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))
    return archive.offset - math.ceil(len(content) / tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE


def _fields(one: Utterance, seconds: float) -> dict[str, Any]:
    known = {"key": one.key, "duration": seconds, "language": one.language, "speaker": one.speaker}
    extra = {
        f"original_{name}" if normalized_name(name) in _OWN_NAMES else name: value for name, value in one.extra.items()
    }
    return {name: value for name, value in known.items() if value is not None} | extra


def _audio_file(one: Utterance) -> tuple[str, bytes, float]:
    """A suffix, the bytes and the seconds. A whole file is copied, and anything else is written without loss."""
    samples, rate = audio_io.decode(one)
    if one.offset is None and one.channel is None:
        with sources.opened(one) as file:
            whole = file.read()
        for suffix in (suffix for suffix, start in _SIGNATURES.items() if re.match(start, whole, re.DOTALL)):
            return suffix, whole, audio_io.measure(one)[0]
    content, steps = io.BytesIO(), samples.astype(np.float64) * 2**23
    if (
        len(samples)
        and samples.shape[1] <= 8
        and not (steps % 1).any()
        and -(2**23) <= steps.min() <= steps.max() < 2**23
    ):
        subtype = "PCM_24" if (steps % 256).any() else "PCM_16"
        soundfile.write(content, (steps * 256).astype(np.int32), rate, subtype, format="FLAC")
        return ".flac", content.getvalue(), len(samples) / rate
    soundfile.write(content, samples, rate, "FLOAT", format="WAV")
    return ".wav", content.getvalue(), len(samples) / rate
