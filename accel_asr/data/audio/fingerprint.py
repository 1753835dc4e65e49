"""Computes the fingerprint of an utterance: a hash of its length and of a few places in its audio.

A fingerprint is cheap, and shows whether two utterances have the same audio, or whether a file was replaced. A
manifest's index (its cached table of rows) stores fingerprints, and checkpoints store digests of them. So nothing that
goes into the hash may change.
"""

import hashlib

from accel_asr.data.audio import levels
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.reader import FLOAT_SUBTYPES, INTEGER_SUBTYPES, Reader, Segment
from accel_asr.data.audio.sources import ByteView

# A probe is a short run of decoded frames, where a frame is one sample of each channel.
PROBE_FRAMES = 2048

_MAX_PROBE_FRAMES = 1 << 22  # for the long probe that replaces two silent ones; about four minutes at 16 kHz
_HASHED_BLOCK_BYTES = 4096
_FINGERPRINT_BYTES = 8
_LOSSLESS_SUBTYPES = (*INTEGER_SUBTYPES, *FLOAT_SUBTYPES)


def read_lossless_probes(reader: Reader, segment: Segment, channel: int | None) -> list[Wave]:
    """Returns probes from a quarter and from half of the way through the segment.

    The list is empty for a lossy file. It is also empty if the reader is not libsndfile's, since only that reader has
    the `subtype` that tells lossless from lossy.
    """
    if not reader.subtype.startswith(_LOSSLESS_SUBTYPES):
        return []
    start, frames = segment

    def read_probe(offset: int, max_frames: int) -> Wave:
        samples = reader.read_unscaled(start + offset, min(max_frames, frames - offset))
        return levels.pick_channel(samples, channel)

    probes = [read_probe(frames // 4, PROBE_FRAMES), read_probe(frames // 2, PROBE_FRAMES)]
    if any(probe.any() for probe in probes):
        return probes
    # Both probes are all zeros. Short words that are padded with silence to one length would then all get the same
    # fingerprint. So the segment is read from its start instead, as one long probe.
    return [read_probe(0, _MAX_PROBE_FRAMES)]


def compute_fingerprint(
    reader: Reader, content: ByteView, segment: Segment, channel: int | None, probes: list[Wave]
) -> int:
    """Returns the fingerprint of a segment, given the file's bytes and the result of `read_lossless_probes`.

    For a lossless file it hashes the probes, so that a WAV and a FLAC of the same audio agree. For any other file it
    hashes undecoded bytes, because the samples that a lossy decoder produces differ between CPUs.
    """
    digest = hashlib.sha256(f"{segment.frames} {reader.sample_rate}".encode())
    if probes:
        for probe in probes:
            digest.update(probe.tobytes())
    else:
        # The bytes are those of the whole file, so the start and the channel must tell its segments apart.
        digest.update(f"{segment.start} {channel}".encode())
        # The hashed blocks start 4, 8, 16, ... KiB before the end of the file. They are counted from the end because
        # tags come first in a file and vary in size. A file that is smaller than one block is hashed whole.
        distance = _HASHED_BLOCK_BYTES
        while distance <= max(content.size, _HASHED_BLOCK_BYTES):
            digest.update(content.read(max(content.size - distance, 0), _HASHED_BLOCK_BYTES))
            distance *= 2
    return int.from_bytes(digest.digest()[:_FINGERPRINT_BYTES])
