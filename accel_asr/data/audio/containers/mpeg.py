"""Finds where a run of MP3 or AAC (ADTS) frames ends, and how many samples it holds.

These formats have no container. A file is just a sequence of frames, and each frame's header gives its own size, sample
rate and channels. So one file ends, and another starts, where that format changes, or at a tag (ID3 or APE metadata),
or at a table.

"Table" always means the Xing or Info table, also called the Xing header, that an MP3 may have in its first frame. That
frame holds no audio, and states the number of frames and bytes in the file.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from accel_asr.data.audio.containers.common import (
    ANY_SIGNATURE,
    APE_MARKER,
    HEAD_BYTES,
    ID3V1_BYTES,
    ID3V1_MARKER,
    ID3V2_START,
    Part,
    skip_id3v2_tags,
)
from accel_asr.data.audio.sources import ByteView

# A regular expression for the first two bytes of a frame of MPEG layer 2, MPEG layer 3 or AAC.
FRAME_SYNC = rb"\xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]"

_FRAME_TAG_OR_FILE_START = re.compile(b"|".join([FRAME_SYNC, ID3V2_START, ANY_SIGNATURE.pattern]), re.DOTALL)

# The header of an MP3 frame has four bytes. Its fields, with their bits from the highest down, are:
#   byte 0  sync (8)
#   byte 1  sync (3), MPEG version (2), layer (2), "no checksum" (1)
#   byte 2  bit rate code (4), sample rate code (2), padding (1), private (1)
#   byte 3  channel mode (2), others (6)
# An optional checksum follows it, then the side information, then the audio or a table.
_MP3_HEADER_BYTES = 4
_CHECKSUM_BYTES = 2
_MP3_SYNC_BITS = 0b1110_0000  # in byte 1
_VERSION_AND_LAYER_BITS = 0b0001_1110  # in byte 1
_NO_CHECKSUM_BIT = 0b0000_0001  # in byte 1
_SAMPLE_RATE_BITS = 0b0000_1100  # in byte 2
_MONO_MODE = 0b1100_0000  # byte 3 is at least this in a mono frame

# These are the values of the version field. They and the tables below are fixed by the MPEG standard.
_MPEG_1 = 3
_MPEG_2 = 2
_MPEG_2_5 = 0
_MPEG_1_SAMPLE_RATES = (44_100, 48_000, 32_000)  # by the sample rate code
_SAMPLE_RATE_DIVISORS = {_MPEG_1: 1, _MPEG_2: 2, _MPEG_2_5: 4}
# Kilobits per second, by the bit rate code. 0 marks a code that gives no bit rate.
_MPEG_1_LAYER_2_KBPS = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0)
_MPEG_1_LAYER_3_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG_2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_BYTES_PER_KILOBIT = 125
_MP3_FRAME_SAMPLES = 1152  # layer 3 of MPEG 2 and 2.5 has half as many
_MAX_MP3_FRAME_BYTES = 1445  # a frame of layer 3 has at most 1441 bytes, so any 1445 bytes hold a whole header

# The header of an AAC frame has seven bytes. The fields that matter here are:
#   bytes 0 and 1  sync (12), MPEG version (1), layer (2, always 0), "no checksum" (1)
#   bytes 2 to 5   profile (2), sample rate code (4), private (1), channels (3), others (4), frame size (13), others (5)
_AAC_HEADER_BYTES = 7
_AAC_SYNC_AND_LAYER_BITS = 0b1111_0110  # in byte 1
_AAC_SYNC = 0b1111_0000
_AAC_FORMAT_BITS = 0b1111_1101_1100_0000  # in bytes 2 and 3: the profile, the sample rate and the channels
_MAX_AAC_SAMPLE_RATE_CODE = 12
_AAC_FRAME_SAMPLES = 1024

# The fields of a table, by their position in it. The flags say which of the two counts are present.
_VARIABLE_BIT_RATE_TABLE = b"Xing"
_CONSTANT_BIT_RATE_TABLE = b"Info"
_TABLE_NAMES = (_VARIABLE_BIT_RATE_TABLE, _CONSTANT_BIT_RATE_TABLE)
_TABLE_NAME = slice(0, 4)
_TABLE_FLAGS = slice(4, 8)
_TABLE_FRAME_COUNT = slice(8, 12)
_TABLE_BYTE_COUNT = slice(12, 16)
_HAS_FRAME_COUNT = 0b01
_HAS_BOTH_COUNTS = 0b11
_TABLE_SLACK_FRAMES = 2  # encoders differ in whether they count the table's own frame

_PARSED_HEADER_BYTES = 6  # enough to parse either kind of header
_FRAME_START_BYTES = 64  # enough to hold a header and a table
_READ_BLOCK_BYTES = 1 << 16
_CONFIRMING_FRAMES = 4  # so many valid headers in a row are taken to be no accident


class _Frame(NamedTuple):
    """What a frame's header says."""

    size: int  # in bytes, with the header
    samples: int  # per channel
    format_id: int  # equal for frames with the same codec, sample rate and number of channels
    table_offset: int  # where a table would start in the frame; 0 for AAC, which has no tables

    @property
    def is_aac(self) -> bool:
        return self.table_offset == 0


class _Table(NamedTuple):
    """What a Xing or Info table says of its file. A count that it lacks is 0."""

    frame_count: int
    byte_count: int
    has_constant_bit_rate: bool


def header_covers_all_audio(content: ByteView, head: bytes) -> bool:
    """Returns whether this is a single MP3 whose table covers all of it. `head` is the first bytes of `content`.

    Without a table, only a walk through all the frames could show that. So the result is False for an MP3 that has no
    table, and for all AAC.
    """
    first_frame = _parse_frame_header(head)
    if first_frame is None:
        return False
    table = _parse_table(head, first_frame)
    if table is None or not table.byte_count:
        return False
    if content.size > table.byte_count + ID3V1_BYTES:  # only a closing ID3v1 tag may follow the stated bytes
        return False

    # The stated number of frames must be able to fill the stated number of bytes.
    if table.has_constant_bit_rate:
        # The second frame is the first with audio, and at a constant bit rate all the others are as large.
        second_frame = _parse_frame_header(content.read(first_frame.size, _PARSED_HEADER_BYTES))
        max_frame_bytes = second_frame.size + 1 if second_frame else 0  # some frames have a byte of padding
    else:
        max_frame_bytes = _MAX_MP3_FRAME_BYTES
    if table.byte_count - first_frame.size > (table.frame_count + _TABLE_SLACK_FRAMES) * max_frame_bytes:
        return False

    # A tool that joins files may write one table for all of them. So the format is probed in the middle and at the end.
    same_format = _compile_header_pattern(head[1], head[2] & _SAMPLE_RATE_BITS, head[3] >= _MONO_MODE)
    last_probe = max(min(table.byte_count, content.size) - _MAX_MP3_FRAME_BYTES, 0)
    probes = (last_probe // 2, last_probe)
    return all(same_format.search(content.read(position, _MAX_MP3_FRAME_BYTES)) for position in probes)


def find_first_part(content: ByteView) -> Part:
    """Returns the run of frames that `content` starts with. Its samples are counted unless it has a correct table."""
    head = content.read(0, HEAD_BYTES)
    first_frame = _parse_frame_header(head)
    assert first_frame is not None  # the caller has confirmed it with `has_frames_at`
    table = _parse_table(head, first_frame)
    no_limit = content.size  # a file has fewer frames than bytes
    if table is None:
        end, frame_count = _walk_frames(content, 0, first_frame, max_frames=no_limit)
        return Part(0, end, counted_samples=frame_count * first_frame.samples)

    audio_start = first_frame.size
    end, frame_count = _walk_frames(content, audio_start, first_frame, max_frames=table.frame_count or no_limit)
    # The table is correct if the file has about the stated number of frames, and does not go on after them. The `0 <`
    # rules out a table that states no count.
    has_stated_frames = 0 < table.frame_count - _TABLE_SLACK_FRAMES <= frame_count
    if has_stated_frames and not _continues_same_file(content, end, first_frame):
        return Part(0, end)

    # The table is wrong, so the part leaves it out, and the decoder cannot be misled by it. But a file with fewer
    # frames than stated has lost its end, and users should be told. So it does not get `has_wrong_length`. Unless it is
    # joined to other files, it is then decoded with its table after all, and the missing audio is reported as an error.
    end, frame_count = _walk_frames(content, audio_start, first_frame, max_frames=no_limit)
    return Part(
        audio_start,
        end,
        has_wrong_length=frame_count > table.frame_count,
        counted_samples=frame_count * first_frame.samples,
    )


def has_frames_at(content: ByteView, position: int) -> bool:
    """Returns whether several frames of one format follow each other from `position` on.

    A single frame proves nothing, since any data holds bytes that look like one header.
    """
    format_ids = set()
    for _ in range(_CONFIRMING_FRAMES):
        frame = _parse_frame_header(content.read(position, _PARSED_HEADER_BYTES))
        if frame is None:
            return False
        format_ids.add(frame.format_id)
        position += frame.size
    return len(format_ids) == 1


def has_xing_table(content: ByteView) -> bool:
    """Returns whether an MP3 file has the name of a table in the first bytes after its tags."""
    frame_start = content.read(skip_id3v2_tags(content, 0), _FRAME_START_BYTES)
    return any(name in frame_start for name in _TABLE_NAMES)


def _parse_frame_header(header: bytes) -> _Frame | None:
    """Returns the MP3 or AAC frame that starts with these bytes, or None if they are no valid header."""
    if len(header) < _PARSED_HEADER_BYTES or header[0] != 0xFF:
        return None
    if header[1] & _AAC_SYNC_AND_LAYER_BITS != _AAC_SYNC:
        return _parse_mp3_header(header[1], header[2], header[3] >= _MONO_MODE)

    fields = int.from_bytes(header[2:6])
    size = fields >> 5 & 0x1FFF
    sample_rate_code = fields >> 26 & 0b1111
    if size < _AAC_HEADER_BYTES or sample_rate_code > _MAX_AAC_SAMPLE_RATE_CODE:
        return None
    format_id = -1 - (fields >> 16 & _AAC_FORMAT_BITS)  # negative, so that it equals no MP3's
    return _Frame(size, _AAC_FRAME_SAMPLES, format_id, table_offset=0)


@lru_cache(maxsize=4096)
def _parse_mp3_header(byte_1: int, byte_2: int, is_mono: bool) -> _Frame | None:
    """Returns the frame of MPEG layer 2 or 3 that has these header fields, or None if they are not valid."""
    version = byte_1 >> 3 & 0b11
    layer = 4 - (byte_1 >> 1 & 0b11)  # the field holds 1 for layer 3, and 2 for layer 2
    bit_rate_code = byte_2 >> 4
    sample_rate_code = byte_2 >> 2 & 0b11
    padding_bytes = byte_2 >> 1 & 1
    if byte_1 < _MP3_SYNC_BITS or layer not in (2, 3):  # the `<` holds unless the top three bits are all set
        return None
    if version not in _SAMPLE_RATE_DIVISORS or sample_rate_code >= len(_MPEG_1_SAMPLE_RATES):
        return None

    if version == _MPEG_1:
        kbps_by_code = _MPEG_1_LAYER_2_KBPS if layer == 2 else _MPEG_1_LAYER_3_KBPS
        samples = _MP3_FRAME_SAMPLES
        side_information_bytes = 17 if is_mono else 32
    else:
        kbps_by_code = _MPEG_2_KBPS
        samples = _MP3_FRAME_SAMPLES if layer == 2 else _MP3_FRAME_SAMPLES // 2
        side_information_bytes = 9 if is_mono else 17
    bytes_per_second = kbps_by_code[bit_rate_code] * _BYTES_PER_KILOBIT
    if not bytes_per_second:
        return None

    sample_rate = _MPEG_1_SAMPLE_RATES[sample_rate_code] // _SAMPLE_RATE_DIVISORS[version]
    return _Frame(
        size=samples * bytes_per_second // sample_rate + padding_bytes,
        samples=samples,
        format_id=(byte_1 & _VERSION_AND_LAYER_BITS) << 3 | sample_rate_code << 1 | is_mono,
        table_offset=_MP3_HEADER_BYTES + side_information_bytes,
    )


def _parse_table(frame_start: bytes, frame: _Frame) -> _Table | None:
    """Returns the table in a frame, given the frame's first bytes, or None if it holds no table."""
    table = frame_start[frame.table_offset :]
    name = table[_TABLE_NAME]
    if name not in _TABLE_NAMES:
        return None
    flags = int.from_bytes(table[_TABLE_FLAGS])
    frame_count = int.from_bytes(table[_TABLE_FRAME_COUNT]) if flags & _HAS_FRAME_COUNT else 0
    # The byte count follows the frame count, so it is at `_TABLE_BYTE_COUNT` only if both are present.
    byte_count = int.from_bytes(table[_TABLE_BYTE_COUNT]) if flags & _HAS_BOTH_COUNTS == _HAS_BOTH_COUNTS else 0
    return _Table(frame_count, byte_count, name == _CONSTANT_BIT_RATE_TABLE)


@lru_cache(maxsize=64)
def _compile_header_pattern(byte_1: int, sample_rate_bits: int, is_mono: bool) -> re.Pattern[bytes]:
    """Returns a pattern for the MP3 headers with this version, layer, sample rate and number of channels."""
    allowed_byte_1 = bytes([byte_1, byte_1 ^ _NO_CHECKSUM_BIT])
    # This range leaves out the bit rate codes 0 and 15, which give no bit rate.
    allowed_byte_2 = bytes(byte for byte in range(0x10, 0xF0) if byte & _SAMPLE_RATE_BITS == sample_rate_bits)
    # The step of 4 keeps the two lowest bits, the rarely used emphasis, at 0. A file that uses it gets the slow check.
    allowed_byte_3 = bytes(byte for byte in range(0, 256, 4) if (byte >= _MONO_MODE) == is_mono)
    return re.compile(
        b"\xff[%s][%s][%s]" % (re.escape(allowed_byte_1), re.escape(allowed_byte_2), re.escape(allowed_byte_3))
    )


def _continues_same_file(content: ByteView, position: int, first_frame: _Frame) -> bool:
    """Returns whether the frame at `position` belongs to the same MP3 file as the frames before it.

    An MP3 frame may keep some of its data in earlier frames (the bit reservoir), but the first frame of a file cannot.
    The first field of the side information says how far back that data begins, so it is 0 in a file's first frame.
    """
    frame_start = content.read(position, _FRAME_START_BYTES).ljust(_FRAME_START_BYTES, b"\0")
    frame = _parse_frame_header(frame_start)
    if frame is None or frame.format_id != first_frame.format_id or not has_frames_at(content, position):
        return False
    if _parse_table(frame_start, frame) is not None:
        return False
    side_information_offset = _MP3_HEADER_BYTES
    if not frame_start[1] & _NO_CHECKSUM_BIT:
        side_information_offset += _CHECKSUM_BYTES
    return frame_start[side_information_offset] > 0


def _walk_frames(content: ByteView, position: int, first_frame: _Frame, max_frames: int) -> tuple[int, int]:
    """Steps through the frames from `position` on, and returns where they end and how many they are.

    It stops after `max_frames`, or at a table, a tag, another file or a frame whose format is not that of
    `first_frame`. It skips damaged bytes.
    """
    frame_count = 0
    end = position
    last_frame_start = position
    while frame_count < max_frames:
        # Step through one block in memory. The extra bytes complete the header and the table of its last frame.
        block = content.read(position, _READ_BLOCK_BYTES + _FRAME_START_BYTES)
        offset = 0
        while offset < _READ_BLOCK_BYTES and frame_count < max_frames:
            frame = _parse_frame_header(block[offset : offset + _PARSED_HEADER_BYTES])
            if frame is None or frame.format_id != first_frame.format_id:
                break
            if block.startswith(_TABLE_NAMES, offset + frame.table_offset):  # a table starts the next file
                return position + offset, frame_count
            last_frame_start = position + offset
            offset += frame.size
            frame_count += 1

        if offset > 0:  # the block held frames, so read the next block from where they end
            end = min(position + offset, content.size)
            position = end
        elif position == content.size:
            break
        else:  # no frame of this format is at `position`
            position, is_same_run = _resynchronize(content, last_frame_start, position, first_frame)
            if not is_same_run:
                return min(end, position), frame_count  # `position` is the lower one if the last frame was cut off
    return end, frame_count


def _resynchronize(
    content: ByteView, last_frame_start: int, expected_position: int, first_frame: _Frame
) -> tuple[int, bool]:
    """Finds the next frame, tag or file, after no frame like `first_frame` was at `expected_position`.

    Returns the position of what it found, and whether the same run of frames goes on there. The search starts inside
    the last frame, because that frame may have been cut off.
    """
    for start in content.search(_FRAME_TAG_OR_FILE_START, last_frame_start + 1):
        tag_end = skip_id3v2_tags(content, start)
        if tag_end > start:
            frame = _parse_frame_header(content.read(tag_end, _PARSED_HEADER_BYTES))
            # Broadcast AAC streams carry tags between their frames, and FFmpeg skips them.
            if first_frame.is_aac and frame is not None and frame.format_id == first_frame.format_id:
                return tag_end, True
            return start, False

        candidate = content.read(start, _FRAME_START_BYTES)
        if ANY_SIGNATURE.match(candidate):
            return start, False
        frame = _parse_frame_header(candidate)
        if frame is None or not has_frames_at(content, start):
            continue
        # Frames go on at `start`. If an ID3v1 or APE tag has closed an MP3 before them, they are another file, even in
        # the same format. In AAC a tag does not close the file, as above.
        has_closing_tag = content.read(expected_position, len(APE_MARKER)).startswith((ID3V1_MARKER, APE_MARKER))
        if has_closing_tag and not first_frame.is_aac:
            return start, False
        return start, frame.format_id == first_frame.format_id
    return content.size, False
