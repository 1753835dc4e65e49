"""What the readers of headers have in common."""

import re
from typing import NamedTuple

from accel_asr.data.audio.sources import Content

# Manifests round their times and lossy codecs pad their ends, so lengths within this many seconds agree.
TOLERANCE_SECONDS = 0.1

HEAD_BYTES = 512

# How a file starts. Each is long enough not to occur in audio by chance.
SIGNATURES = {
    "pcm": (
        rb"RIF[FX]....WAVE|RF64....WAVE|riff\x2e\x91\xcf\x11|FORM....AIF[FC]|\.snd\x00\x00..|dns\...\x00\x00"
        rb"|NIST_1A\n|caff\x00\x01\x00\x00"
    ),
    "flac": rb"fLaC[\x00\x80]\x00\x00\x22",
    "ogg": rb"OggS\x00\x02\x00\x00",
    "mp4": rb"\x00\x00\x00.ftyp",
    "matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",
}
ANY_SIGNATURE = re.compile(b"|".join(SIGNATURES.values()), re.DOTALL)


class Undecodable(Exception):
    """Its text continues "cannot be decoded as audio: "."""


class Part(NamedTuple):
    """One of the files that were joined, or a stretch of MP3 or AAC frames of one format."""

    start: int  # in bytes
    end: int
    is_corrected: bool = False  # a decoder that is given the whole file may not stop where its audio ends
    header: bytes = b""  # to be read in place of its first bytes
    counted_frames: int = 0  # of audio, if it is MP3 or AAC with no header that gives the length


def after_id3(content: Content, position: int) -> int:
    """Where the ID3v2 tags end that start at `position`. Without one, that is `position`."""
    while len(tag := content.at(position, 10)) == 10 and tag.startswith(b"ID3") and tag[3] <= 4 and tag[6:].isascii():
        footer = 10 if tag[5] & 0x10 else 0
        position += 10 + (tag[6] << 21 | tag[7] << 14 | tag[8] << 7 | tag[9]) + footer
    return position


def next_signature(content: Content, position: int) -> int:
    """Where the next file starts, or else the end."""
    return next(content.search(ANY_SIGNATURE, position), content.size)
