"""Parses the headers of the uncompressed formats: WAV, RF64, Wave64, AIFF, AU, CAF and NIST SPHERE.

Each header says where the samples start and how many bytes they take. AU and SPHERE have one flat header. The others
are a sequence of chunks, each of which is a name, a size and a body, and one of the chunks holds the samples.
`head` is always the first bytes of the file.
"""

import re
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

from accel_asr.data.audio.sources import ByteView

MAX_CHUNKS = 1000  # a damaged file must not keep a parser busy


class ChunkLayout(NamedTuple):
    """How a format writes the header of a chunk."""

    byte_order: Literal["little", "big"]
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2  # a body is padded to a multiple of this many bytes
    header_bytes_in_size: int = 0  # Wave64's sizes include the chunk's own header


class Chunk(NamedTuple):
    name: bytes  # four bytes; of Wave64's longer names, the first four
    body_start: int
    body_size: int


class PcmHeader(NamedTuple):
    """What a file's header says about its samples."""

    data_start: int
    data_size: int  # in bytes, as stated, which may be wrong
    bytes_per_second: float
    bytes_per_frame: int  # a frame is one sample of each channel
    layout: ChunkLayout
    # Where in the file `data_size` is written, so that a wrong size can be corrected. It is None for Wave64 and SPHERE:
    # libsndfile ignores their stated size, and reads to the end of the file.
    size_field: slice | None


_LITTLE_ENDIAN = ChunkLayout("little")
_BIG_ENDIAN = ChunkLayout("big")
_WAVE64 = ChunkLayout("little", name_bytes=16, size_bytes=8, alignment=8, header_bytes_in_size=24)
_CAF = ChunkLayout("big", size_bytes=8, alignment=1)

# The first chunk follows the file's own marker, size and type.
_FIRST_CHUNK_OFFSET = 12  # in WAV, RF64 and AIFF
_WAVE64_FIRST_CHUNK_OFFSET = 40
_CAF_FIRST_CHUNK_OFFSET = 8

_WAV_LAYOUTS = {b"RIFF": _LITTLE_ENDIAN, b"RF64": _LITTLE_ENDIAN, b"RIFX": _BIG_ENDIAN, b"riff": _WAVE64}
# WAV's "fmt " chunk: codec, channels and sample rate (all skipped), bytes per second, bytes per frame.
_WAV_FORMAT_FIELDS = {"little": struct.Struct("<8xIH"), "big": struct.Struct(">8xIH")}
_RF64_DATA_SIZE = slice(28, 36)  # in the "ds64" chunk, which comes first

# AIFF's "COMM" chunk: channels, frames (skipped), bit depth, and the sample rate's exponent and mantissa.
_AIFF_FORMAT_FIELDS = struct.Struct(">H4xHHQ")
# The sample rate is an 80-bit float.
_AIFF_EXPONENT_BIAS = 16383
_AIFF_FRACTION_BITS = 63

# AU's header: marker (skipped), start of the samples, their size, encoding, sample rate, channels.
_AU_FIELDS = {"little": struct.Struct("<4x5I"), "big": struct.Struct(">4x5I")}
_AU_DATA_SIZE = slice(8, 12)
# The encodings 3 to 7 are integers of 16, 24 and 32 bits, float and double. Any other, such as mu-law, counts as one
# byte.
_AU_SAMPLE_BYTES_BY_ENCODING = {3: 2, 4: 3, 5: 4, 6: 4, 7: 8}

# CAF's "desc" chunk, which comes first: sample rate, codec and flags (both skipped), bytes per frame.
_CAF_FORMAT_FIELDS = struct.Struct(">d8xI")
_CAF_FORMAT_OFFSET = 20

# SPHERE's header is text. Its second line is its own size, and the others are like "sample_rate -i 16000".
_SPHERE_HEADER_SIZE = slice(8, 16)
_SPHERE_SEARCHED_BYTES = 1024
_SPHERE_FIELD = re.compile(rb"\n(sample_count|sample_n_bytes|channel_count|sample_rate) -\w+ (\d{1,15})")


def parse_header(content: ByteView, head: bytes) -> PcmHeader | None:
    """Returns the file's header, or None if it is not understood. The decoder will then report what is wrong."""
    try:
        return _PARSERS_BY_MARKER[head[:4]](content, head)
    except (struct.error, KeyError, ValueError, OverflowError):
        return None


def iterate_chunks(content: ByteView, head: bytes, position: int, layout: ChunkLayout) -> Iterator[Chunk]:
    """Yields the chunks from `position` to the end of the file."""
    byte_order, name_bytes, size_bytes, alignment, header_bytes_in_size = layout
    for _ in range(MAX_CHUNKS):
        body_start = position + name_bytes + size_bytes
        # A chunk's header that lies within `head` is taken from there, which saves a read from the file.
        header = head[position:body_start] if body_start <= len(head) else content.read(position, body_start - position)
        if not header:
            return
        body_size = max(int.from_bytes(header[name_bytes:], byte_order) - header_bytes_in_size, 0)
        yield Chunk(header[:4], body_start, body_size)
        padding = -body_size % alignment  # the bytes up to the next multiple of `alignment`
        position = body_start + body_size + padding


def _locate_size_field(body_start: int, layout: ChunkLayout) -> slice:
    """Returns the bytes of the file that hold the size of the chunk whose body starts at `body_start`."""
    return slice(body_start - layout.size_bytes, body_start)


def _parse_wav_header(content: ByteView, head: bytes) -> PcmHeader | None:
    """Parses WAV of either byte order, RF64 and Wave64."""
    marker = head[:4]
    layout = _WAV_LAYOUTS[marker]
    first_chunk = _WAVE64_FIRST_CHUNK_OFFSET if layout is _WAVE64 else _FIRST_CHUNK_OFFSET
    bytes_per_second = 0
    bytes_per_frame = 0
    for name, body_start, body_size in iterate_chunks(content, head, first_chunk, layout):
        if name == b"fmt ":
            fields = _WAV_FORMAT_FIELDS[layout.byte_order]
            if body_start + fields.size <= len(head):
                bytes_per_second, bytes_per_frame = fields.unpack_from(head, body_start)
            else:
                bytes_per_second, bytes_per_frame = fields.unpack(content.read(body_start, fields.size))
        elif name == b"data":
            if marker == b"RF64":  # the chunk's own 32-bit size is only a placeholder
                data_size = int.from_bytes(head[_RF64_DATA_SIZE], "little")
                return PcmHeader(body_start, data_size, bytes_per_second, bytes_per_frame, layout, _RF64_DATA_SIZE)
            size_field = None if layout is _WAVE64 else _locate_size_field(body_start, layout)
            return PcmHeader(body_start, body_size, bytes_per_second, bytes_per_frame, layout, size_field)
    return None


def _parse_aiff_header(content: ByteView, head: bytes) -> PcmHeader | None:
    sample_rate = 0.0
    bytes_per_frame = 0
    for name, body_start, body_size in iterate_chunks(content, head, _FIRST_CHUNK_OFFSET, _BIG_ENDIAN):
        if name == b"COMM":
            body = content.read(body_start, _AIFF_FORMAT_FIELDS.size)
            channels, bit_depth, exponent, mantissa = _AIFF_FORMAT_FIELDS.unpack(body)
            sample_rate = mantissa * 2.0 ** (exponent - _AIFF_EXPONENT_BIAS - _AIFF_FRACTION_BITS)
            bytes_per_frame = channels * ((bit_depth + 7) // 8)
        elif name == b"SSND":
            bytes_per_second = sample_rate * bytes_per_frame
            size_field = _locate_size_field(body_start, _BIG_ENDIAN)
            return PcmHeader(body_start, body_size, bytes_per_second, bytes_per_frame, _BIG_ENDIAN, size_field)
    return None


def _parse_au_header(content: ByteView, head: bytes) -> PcmHeader:
    layout = _BIG_ENDIAN if head.startswith(b".snd") else _LITTLE_ENDIAN
    data_start, data_size, encoding, sample_rate, channels = _AU_FIELDS[layout.byte_order].unpack_from(head)
    bytes_per_frame = channels * _AU_SAMPLE_BYTES_BY_ENCODING.get(encoding, 1)
    return PcmHeader(data_start, data_size, sample_rate * bytes_per_frame, bytes_per_frame, layout, _AU_DATA_SIZE)


def _parse_caf_header(content: ByteView, head: bytes) -> PcmHeader | None:
    sample_rate, bytes_per_frame = _CAF_FORMAT_FIELDS.unpack_from(head, _CAF_FORMAT_OFFSET)
    for name, body_start, body_size in iterate_chunks(content, head, _CAF_FIRST_CHUNK_OFFSET, _CAF):
        if name == b"data":
            size_field = _locate_size_field(body_start, _CAF)
            return PcmHeader(body_start, body_size, sample_rate * bytes_per_frame, bytes_per_frame, _CAF, size_field)
    return None


def _parse_sphere_header(content: ByteView, head: bytes) -> PcmHeader:
    text = content.read(0, _SPHERE_SEARCHED_BYTES)
    fields = {name: int(value) for name, value in _SPHERE_FIELD.findall(text)}
    bytes_per_frame = fields[b"sample_n_bytes"] * fields[b"channel_count"]
    return PcmHeader(
        data_start=abs(int(head[_SPHERE_HEADER_SIZE])),  # a damaged header must not give a negative position
        data_size=fields[b"sample_count"] * bytes_per_frame,
        bytes_per_second=fields[b"sample_rate"] * bytes_per_frame,
        bytes_per_frame=bytes_per_frame,
        layout=_LITTLE_ENDIAN,  # SPHERE has no chunks; this is only for parsing what follows the samples
        size_field=None,
    )


_PARSERS_BY_MARKER = {
    **dict.fromkeys(_WAV_LAYOUTS, _parse_wav_header),
    b"FORM": _parse_aiff_header,
    b".snd": _parse_au_header,
    b"dns.": _parse_au_header,
    b"caff": _parse_caf_header,
    b"NIST": _parse_sphere_header,
}
