"""Finds where a Matroska or WebM file ends.

Such a file has two top-level elements: the EBML header, and one Segment that holds everything else. Each element is a
four-byte ID, a size of one to eight bytes, and a body of that size. `head` is always the first bytes of the file.
"""

import re

from accel_asr.data.audio.containers.common import HEAD_BYTES, SIGNATURES, Part
from accel_asr.data.audio.sources import ByteView

_SIGNATURE = re.compile(SIGNATURES["matroska"], re.DOTALL)
_TOP_LEVEL_ELEMENTS = 2
_ID_BYTES = 4
_MAX_SIZE_BYTES = 8


def header_covers_all_audio(content: ByteView, head: bytes) -> bool:
    """Returns whether the Segment reaches the end of `content`, so that no other file can follow it."""
    return _read_stated_end(head) >= content.size


def find_first_part(content: ByteView) -> Part:
    """Returns the file that `content` starts with. It ends where the next Matroska file starts."""
    stated_end = _read_stated_end(content.read(0, HEAD_BYTES))
    later_files = content.search(_SIGNATURE, max(stated_end, 1))  # position 0 holds this file's own signature
    return Part(0, next(later_files, content.size))


def _read_stated_end(head: bytes) -> int:
    """Returns the position at which the Segment says it ends, or 0 if it does not say, as in a browser's recording."""
    position = 0
    for _ in range(_TOP_LEVEL_ELEMENTS):
        position += _ID_BYTES
        size_field = head[position : position + _MAX_SIZE_BYTES]
        if not size_field or not size_field[0]:  # `head` has ended, or is damaged: no size starts with a zero byte
            return 0
        # The size is a variable-length integer: 1xxxxxxx has one byte, 01xxxxxx xxxxxxxx has two, and so on. The x
        # bits, seven for each byte, hold the value. If they are all ones, the size is unknown.
        leading_zeros = 8 - size_field[0].bit_length()
        size_bytes = leading_zeros + 1
        all_ones = (1 << 7 * size_bytes) - 1
        size = int.from_bytes(size_field[:size_bytes]) & all_ones
        if size == all_ones:
            return 0
        position += size_bytes + size
    return position
