"""Finds where a FLAC file ends, and whether its header states the right number of samples.

A FLAC file is the marker "fLaC", some metadata blocks, and then compressed frames. The first block, STREAMINFO, states
the number of samples. Each frame's header says which samples the frame holds, so the last frame gives the true number.
Samples are counted per channel. `head` is always the first bytes of the file.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from accel_asr.data.audio.containers.common import HEAD_BYTES, SIGNATURES, Part, find_next_signature
from accel_asr.data.audio.sources import ByteView

_SIGNATURE = re.compile(SIGNATURES["flac"])
_MARKER_BYTES = 4

# A metadata block starts with one byte for its type and three for the size of its body.
_METADATA_HEADER_BYTES = 4
_LAST_METADATA_FLAG = 0x80

# The fields of STREAMINFO, by their position in the file. A block size is the number of samples in a frame.
_MIN_BLOCK_SIZE = slice(8, 10)
_MAX_BLOCK_SIZE = slice(10, 12)
_MAX_FRAME_SIZE = slice(15, 18)  # in bytes, or 0 if the encoder did not record it
_CHANNELS_AND_DEPTH = slice(20, 22)  # 4 bits of the rate, 3 for channels - 1, 5 for bit depth - 1, 4 of the total
_TOTAL_SAMPLES = slice(21, 26)  # the low 36 bits of these five bytes
_TOTAL_SAMPLES_LIMIT = 1 << 36

# A frame's header has these fields, in order:
#   2 bytes       the sync code, whose last bit says whether the block size varies
#   1 byte        a code for the block size and a code for the sample rate, 4 bits each
#   1 byte        the channels and the bit depth
#   1 to 7 bytes  the number of the frame, or of its first sample if the block size varies
#   0 to 4 bytes  a block size and a sample rate that have no code
#   1 byte        a CRC-8 of all the above
_FIXED_SIZE_SYNC = b"\xff\xf8"
_VARIABLE_SIZE_SYNC = b"\xff\xf9"
_CODES_OFFSET = 2
_NUMBER_OFFSET = 4
_MAX_FRAME_HEADER_BYTES = 16
# The FLAC specification fixes these tables. A block size of 0 marks a code without a size of its own: code 0 is
# reserved, and with the codes 6 and 7 the size is in the extra bytes.
_BLOCK_SIZE_BY_CODE = (0, 192, 576, 1152, 2304, 4608, 0, 0, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_EXTRA_BYTES_BY_SIZE_CODE = {6: 1, 7: 2}
_EXTRA_BYTES_BY_RATE_CODE = {12: 1, 13: 2, 14: 2}
_CRC_POLYNOMIAL = 0x107

_FRAME_SEARCH_BYTES = (1 << 13, 1 << 16)  # how far to look back for a frame, at the first and the second try
_MAX_FRAME_BYTES = 1 << 20  # `find_first_part` looks for the last frames in this many bytes at the end of a file
# `header_covers_all_audio` runs each time that a file is opened, so it searches only a small file for a second
# signature. A larger file is left to `find_first_part`, whose result is cached.
_MAX_SIGNATURE_SEARCH_BYTES = 1 << 20

# In a single file, the frame at this fraction of the bytes holds about the same fraction of the samples, give or take
# the deviation below. `_may_be_joined` tests that. Both values are heuristics, and a false alarm costs only a search.
_PROBED_FRACTION = 0.72
_MAX_FRACTION_DEVIATION = 0.15


def _compute_crc_of_byte(value: int) -> int:
    for _ in range(8):
        value <<= 1
        if value > 0xFF:
            value ^= _CRC_POLYNOMIAL
    return value


_CRC_TABLE = bytes(map(_compute_crc_of_byte, range(256)))


class _Frame(NamedTuple):
    """The samples that a frame holds."""

    first_sample: int
    end_sample: int  # exclusive


def header_covers_all_audio(content: ByteView, head: bytes) -> bool:
    """Returns whether this is a single file whose last frame ends at the stated number of samples."""
    stated_samples = _read_stated_samples(head)
    last_frame = _find_frame_before(content, content.size, head)
    if last_frame is None or last_frame.end_sample != stated_samples:
        return False
    if not _may_be_joined(content, head, stated_samples):
        return True
    if content.size > _MAX_SIGNATURE_SEARCH_BYTES:
        return False
    second_signature = next(content.search(_SIGNATURE, 1), None)  # position 0 holds this file's own signature
    return second_signature is None


def find_first_part(content: ByteView) -> Part:
    """Returns the FLAC file that `content` starts with, with a corrected header if it states too few samples."""
    head = content.read(0, HEAD_BYTES)
    end = find_next_signature(content, _skip_metadata(content))
    tail_start = max(end - _MAX_FRAME_BYTES, 0)
    true_samples = _find_end_sample(content.read(tail_start, end - tail_start), head)
    stated_samples = _read_stated_samples(head)
    # The header is left alone in two cases. With fewer samples than stated, the file is cut short, and decoding it will
    # report that. With `_TOTAL_SAMPLES_LIMIT` or more, the true number would not fit into the header.
    if true_samples <= stated_samples or true_samples >= _TOTAL_SAMPLES_LIMIT:
        return Part(0, end)
    # Adding the difference keeps the field's top four bits, which belong to the bit depth.
    field = int.from_bytes(head[_TOTAL_SAMPLES]) + true_samples - stated_samples
    header = head[: _TOTAL_SAMPLES.start] + field.to_bytes(_TOTAL_SAMPLES.stop - _TOTAL_SAMPLES.start)
    return Part(0, end, has_wrong_length=True, corrected_header=header)


def _read_stated_samples(head: bytes) -> int:
    return int.from_bytes(head[_TOTAL_SAMPLES]) % _TOTAL_SAMPLES_LIMIT


def _may_be_joined(content: ByteView, head: bytes, stated_samples: int) -> bool:
    """Returns whether `content` may be several joined files, although its last frame ends at the stated samples.

    That happens if the first and the last file are equally long, because each file counts its samples from 0. With two
    such files, the frame at 72% of the bytes is at about 44% of the stated samples, and with three it is at 16%. More
    than three files are recognised by their size instead: `content` is larger than the stated samples would be without
    compression, or larger than they would be if every frame had the largest size that the header states.
    """
    fields = int.from_bytes(head[_CHANNELS_AND_DEPTH])
    channels = (fields >> 9 & 0b111) + 1
    bit_depth = (fields >> 4 & 0b11111) + 1
    uncompressed_bytes = stated_samples * channels * bit_depth // 8
    if content.size > uncompressed_bytes or _exceeds_stated_frames(content, head, stated_samples):
        return True
    frame = _find_frame_before(content, int(content.size * _PROBED_FRACTION), head)
    if frame is None:
        return True
    min_fraction = frame.first_sample / stated_samples - _MAX_FRACTION_DEVIATION
    max_fraction = frame.end_sample / stated_samples + _MAX_FRACTION_DEVIATION
    return not min_fraction < _PROBED_FRACTION < max_fraction


def _exceeds_stated_frames(content: ByteView, head: bytes, stated_samples: int) -> bool:
    """Returns whether the audio takes more bytes than the stated samples could, with every frame at its largest."""
    max_frame_bytes = int.from_bytes(head[_MAX_FRAME_SIZE])
    min_block_size = int.from_bytes(head[_MIN_BLOCK_SIZE])
    if not max_frame_bytes or not min_block_size:  # the header does not give them
        return False
    max_audio_bytes = math.ceil(stated_samples / min_block_size) * max_frame_bytes
    # The second comparison is the exact one, but it must read the metadata. The first avoids that for most files.
    return content.size > max_audio_bytes and content.size - _skip_metadata(content) > max_audio_bytes


def _skip_metadata(content: ByteView) -> int:
    """Returns the position of the first frame."""
    position = _MARKER_BYTES
    while header := content.read(position, _METADATA_HEADER_BYTES):
        position += _METADATA_HEADER_BYTES + int.from_bytes(header[1:])
        if header[0] & _LAST_METADATA_FLAG:
            break
    return position


def _find_end_sample(tail: bytes, head: bytes) -> int:
    """Returns the sample at which the last frame in `tail` ends, or 0 if no frame is found.

    Compressed audio looks like a frame header now and then. So a frame counts only if it starts where an earlier frame
    ends, or at sample 0.
    """
    end_by_first_sample: dict[int, int] = {}
    for sync in (_FIXED_SIZE_SYNC, _VARIABLE_SIZE_SYNC):
        for frame in _iterate_frames_backwards(tail, head, sync):
            if frame.end_sample in end_by_first_sample:  # a later frame starts here, which confirms that frame
                return end_by_first_sample[frame.end_sample]
            end_by_first_sample[frame.first_sample] = frame.end_sample
    return end_by_first_sample.get(0, 0)  # the only frame of a very short file has no earlier frame to confirm it


def _find_frame_before(content: ByteView, position: int, head: bytes) -> _Frame | None:
    """Returns the last frame that starts before `position`, or None if there is none nearby."""
    has_fixed_block_size = head[_MIN_BLOCK_SIZE] == head[_MAX_BLOCK_SIZE]
    sync = _FIXED_SIZE_SYNC if has_fixed_block_size else _VARIABLE_SIZE_SYNC
    for search_bytes in _FRAME_SEARCH_BYTES:
        data = content.read(max(position - search_bytes, 0), min(search_bytes, position))
        frame = next(_iterate_frames_backwards(data, head, sync), None)
        if frame is not None:
            return frame
    return None


def _iterate_frames_backwards(data: bytes, head: bytes, sync: bytes) -> Iterator[_Frame]:
    """Yields every frame in `data` that starts with `sync` and has a valid header, the last one first."""
    position = data.rfind(sync)
    while position >= 0:
        frame = _parse_frame_header(data[position : position + _MAX_FRAME_HEADER_BYTES], head)
        if frame is not None:
            yield frame
        position = data.rfind(sync, 0, position)


def _parse_frame_header(header: bytes, head: bytes) -> _Frame | None:
    """Returns the frame that starts with `header`, or None if its number is malformed or its CRC is wrong."""
    header = header.ljust(_MAX_FRAME_HEADER_BYTES)  # near the end of the data, fewer bytes may be left

    # The number is coded as UTF-8 codes a character. The leading ones of the first byte give the number of bytes, and
    # each later byte holds six bits.
    first_byte = header[_NUMBER_OFFSET]
    leading_ones = 8 - (first_byte ^ 0xFF).bit_length()
    if leading_ones in (1, 8):  # 10xxxxxx only continues a number, and 11111111 is not used
        return None
    number = first_byte & (0x7F >> leading_ones)
    number_end = _NUMBER_OFFSET + (leading_ones or 1)
    for byte in header[_NUMBER_OFFSET + 1 : number_end]:
        number = number << 6 | byte & 0x3F

    size_code = header[_CODES_OFFSET] >> 4
    rate_code = header[_CODES_OFFSET] & 0x0F
    size_end = number_end + _EXTRA_BYTES_BY_SIZE_CODE.get(size_code, 0)
    # The codes 6 and 7 mean that the extra bytes hold the block size minus 1.
    block_size = _BLOCK_SIZE_BY_CODE[size_code] or int.from_bytes(header[number_end:size_end]) + 1

    # The CRC of some bytes followed by their own CRC is 0.
    crc_offset = size_end + _EXTRA_BYTES_BY_RATE_CODE.get(rate_code, 0)
    crc = 0
    for byte in header[: crc_offset + 1]:
        crc = _CRC_TABLE[crc ^ byte]
    if crc:
        return None

    has_variable_block_size = header[1] & 1
    first_sample = number if has_variable_block_size else number * int.from_bytes(head[_MAX_BLOCK_SIZE])
    return _Frame(first_sample, first_sample + block_size)
