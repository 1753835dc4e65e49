"""FLAC: a header with the number of samples, then frames that each say where in the audio they are."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from accel_asr.data.audio.containers.common import HEAD_BYTES, SIGNATURES, Part, next_signature
from accel_asr.data.audio.sources import Content

_SIGNATURE = re.compile(SIGNATURES["flac"])
_MOST_SEARCHED_BYTES = 1 << 20  # a larger file is split, which is done only once
_TOTAL_BITS = 36
_TOTAL_END = 26  # the byte after the number of samples
_LONGEST_HEADER = 16
_USUAL_FRAME, _LONGEST_FRAME = 1 << 13, 1 << 20
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << power for power in range(8)))
_EXTRA_SIZE_BYTES = {6: 1, 7: 2}
_EXTRA_RATE_BYTES = {12: 1, 13: 2, 14: 2}
# The last frame does not tell one file from several of the same length. With two or three, the frame at this share
# of the bytes is far from this share of the audio. More than that are larger than the audio would be uncompressed.
_PROBED_SHARE, _MOST_DEVIATION = 0.72, 0.15


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value << 1 ^ 0x107) if value & 0x80 else value << 1
    return value


_CRC = bytes(map(_crc_of_byte, range(256)))


class _Frame(NamedTuple):
    first: int  # its first sample
    end: int


def _stated_samples(head: bytes) -> int:
    return int.from_bytes(head[21:_TOTAL_END]) % (1 << _TOTAL_BITS)


def is_plain(content: Content, head: bytes) -> bool:
    stated = _stated_samples(head)
    last = _frame_before(content, content.size, head)
    if last is None or last.end != stated:
        return False
    if not _may_be_repeated(content, head, stated):
        return True
    return content.size <= _MOST_SEARCHED_BYTES and not any(content.search(_SIGNATURE, 1))


def _may_be_repeated(content: Content, head: bytes, samples: int) -> bool:
    channels = (head[20] >> 1 & 7) + 1
    bits = ((head[20] & 1) << 4 | head[21] >> 4) + 1
    if content.size > samples * channels * bits // 8:
        return True
    probed = _frame_before(content, int(content.size * _PROBED_SHARE), head)
    if probed is None:
        return True
    return not probed.first / samples - _MOST_DEVIATION < _PROBED_SHARE < probed.end / samples + _MOST_DEVIATION


def first_part(content: Content) -> Part:
    head = content.at(0, HEAD_BYTES)
    end = next_signature(content, _after_metadata(content))
    start = max(end - _LONGEST_FRAME, 0)
    held = _held_samples(content.at(start, end - start), head)
    if held <= _stated_samples(head) or held >> _TOTAL_BITS:
        return Part(0, end)
    field = int.from_bytes(head[21:_TOTAL_END]) - _stated_samples(head) + held
    return Part(0, end, is_corrected=True, header=head[:21] + field.to_bytes(5))


def _after_metadata(content: Content) -> int:
    position = 4
    while block := content.at(position, 4):
        position += 4 + int.from_bytes(block[1:])
        if block[0] & 0x80:
            break
    return position


def _held_samples(tail: bytes, head: bytes) -> int:
    """Audio looks like a frame's header now and then, so the last frame must follow on from another."""
    ends_by_first: dict[int, int] = {}
    for sync in (b"\xff\xf8", b"\xff\xf9"):
        for frame in _frames_backwards(tail, head, sync):
            if frame.end in ends_by_first:
                return ends_by_first[frame.end]
            ends_by_first[frame.first] = frame.end
    return ends_by_first.get(0, 0)


def _frame_before(content: Content, position: int, head: bytes) -> _Frame | None:
    sync = b"\xff\xf8" if head[8:10] == head[10:12] else b"\xff\xf9"  # the least and the most samples in a frame
    for reach in (_USUAL_FRAME, 8 * _USUAL_FRAME):
        block = content.at(max(position - reach, 0), min(reach, position))
        start = len(block)
        while (start := block.rfind(sync, 0, start)) >= 0:
            if frame := _frame(block[start : start + _LONGEST_HEADER], head):
                return frame
    return None


def _frames_backwards(block: bytes, head: bytes, sync: bytes) -> Iterator[_Frame]:
    position = len(block)
    while (position := block.rfind(sync, 0, position)) >= 0:
        if frame := _frame(block[position : position + _LONGEST_HEADER], head):
            yield frame


def _frame(header: bytes, head: bytes) -> _Frame | None:
    header = header.ljust(_LONGEST_HEADER)
    # The frame's number is coded as UTF-8 codes a character.
    leading_ones = 8 - (header[4] ^ 0xFF).bit_length()
    if leading_ones in (1, 8):
        return None
    number = header[4] & 0x7F >> leading_ones
    position = 4 + max(leading_ones, 1)
    for byte in header[5:position]:
        number = number << 6 | byte & 0x3F

    size_bytes = _EXTRA_SIZE_BYTES.get(header[2] >> 4, 0)
    size = _BLOCK_SIZES[header[2] >> 4] or int.from_bytes(header[position : position + size_bytes]) + 1
    position += size_bytes + _EXTRA_RATE_BYTES.get(header[2] & 15, 0)
    crc = 0
    for byte in header[: position + 1]:
        crc = _CRC[crc ^ byte]
    if crc:
        return None
    counts_samples = header[1] & 1
    first = number if counts_samples else number * int.from_bytes(head[10:12])
    return _Frame(first, first + size)
