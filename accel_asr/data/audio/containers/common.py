"""What the container parsers share: the signatures that files start with, ID3 tags, and the `Part` that they return."""

import re
from typing import NamedTuple

from accel_asr.data.audio.sources import ByteView

# Manifests round their times and lossy codecs pad their ends, so lengths within this many seconds count as equal.
TOLERANCE_SECONDS = 0.1

# A parser's `head` argument is this many bytes from the start of the file.
HEAD_BYTES = 512

# Regular expressions for the first bytes of a file, by the name of its parser. Each is long enough not to occur in
# audio by chance. MP3 and AAC have no such signature, so they are not listed (see `mpeg.FRAME_SYNC`). Compile the
# expressions with re.DOTALL, so that a dot matches any byte.
SIGNATURES = {
    "pcm": b"|".join(
        [
            rb"RIF[FX]....WAVE",  # WAV, little-endian or big-endian
            rb"RF64....WAVE",  # RF64, which is WAV with 64-bit sizes
            rb"riff\x2e\x91\xcf\x11",  # Wave64
            rb"FORM....AIF[FC]",  # AIFF and AIFF-C
            rb"\.snd\x00\x00..",  # AU, big-endian: ".snd", then the header's size in four bytes, the high two being 0
            rb"dns\...\x00\x00",  # AU, little-endian: "dns" and a literal dot, then that size with its low bytes first
            rb"NIST_1A\n",  # NIST SPHERE
            rb"caff\x00\x01\x00\x00",  # CAF
        ]
    ),
    "flac": rb"fLaC[\x00\x80]\x00\x00\x22",  # the marker, then the header of the 34-byte STREAMINFO block
    "ogg": rb"OggS\x00\x02\x00\x00",  # a page that is flagged as the first of its stream
    "mp4": rb"\x00\x00\x00.ftyp",  # a short `ftyp` box
    "matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",  # the EBML header's ID and size, then its version element
}
ANY_SIGNATURE = re.compile(b"|".join(SIGNATURES.values()), re.DOTALL)

# Tags hold a title, a cover picture and the like. ID3v2 usually precedes the audio. ID3v1 and APE tags follow it.
ID3V2_START = rb"ID3[\x02-\x04]\x00"  # a regular expression for the marker and a version from 2.2.0 to 2.4.0
ID3V1_MARKER = b"TAG"
ID3V1_BYTES = 128
APE_MARKER = b"APETAGEX"

# An ID3v2 header is "ID3", a major and a minor version, flags, and the size of the tag's body in four bytes.
_ID3V2_HEADER_BYTES = 10
_ID3V2_MAJOR_VERSION_OFFSET = 3
_ID3V2_FLAGS_OFFSET = 5
_ID3V2_SIZE = slice(6, 10)
_ID3V2_MAX_VERSION = 4
_ID3V2_FOOTER_FLAG = 0x10
_ID3V2_FOOTER_BYTES = 10


class UndecodableError(Exception):
    """The bytes cannot be decoded. Users see the message after "FILE cannot be decoded as audio: "."""


class Part(NamedTuple):
    """A range of bytes that a decoder can read by itself.

    It is a whole file, one of several files that were joined end to end, or a run of MP3 or AAC frames of one format.
    """

    start: int
    end: int
    # True if a decoder that is given the file as it is may stop before or after the end of the audio.
    has_wrong_length: bool = False
    # A copy of the part's header with the true length written in. The decoder reads it in place of the original. It is
    # empty if the header needs no correction.
    corrected_header: bytes = b""
    # For MP3 or AAC that states no length, or a wrong one: the samples per channel, counted from the frames. Else 0.
    counted_samples: int = 0


def skip_id3v2_tags(content: ByteView, position: int) -> int:
    """Returns the position after the ID3v2 tags that start at `position`, or `position` itself if none does."""
    while True:
        header = content.read(position, _ID3V2_HEADER_BYTES)
        if len(header) < _ID3V2_HEADER_BYTES or not header.startswith(b"ID3"):
            return position
        # In a real tag, each byte of the size holds only seven bits, and so is below 128. `isascii` tests exactly that.
        size = header[_ID3V2_SIZE]
        if header[_ID3V2_MAJOR_VERSION_OFFSET] > _ID3V2_MAX_VERSION or not size.isascii():
            return position
        position += _ID3V2_HEADER_BYTES + (size[0] << 21 | size[1] << 14 | size[2] << 7 | size[3])
        if header[_ID3V2_FLAGS_OFFSET] & _ID3V2_FOOTER_FLAG:
            position += _ID3V2_FOOTER_BYTES


def find_next_signature(content: ByteView, position: int) -> int:
    """Returns where the next file with a signature starts, at or after `position`, or else the size of `content`."""
    return next(content.search(ANY_SIGNATURE, position), content.size)
