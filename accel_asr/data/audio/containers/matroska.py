"""Matroska and WebM: a header and one segment, each with an ID of four bytes and a size."""

import re

from accel_asr.data.audio.containers.common import HEAD_BYTES, SIGNATURES, Part
from accel_asr.data.audio.sources import Content

_SIGNATURE = re.compile(SIGNATURES["matroska"], re.DOTALL)


def is_plain(content: Content, head: bytes) -> bool:
    return _stated_end(head) >= content.size


def first_part(content: Content) -> Part:
    stated_end = _stated_end(content.at(0, HEAD_BYTES))
    return Part(0, next(content.search(_SIGNATURE, max(stated_end, 1)), content.size))


def _stated_end(head: bytes) -> int:
    """0 if there is none, as in a browser's recording."""
    position = 0
    for _ in ("header", "segment"):
        field = head[position + 4 : position + 12]
        if not field or not field[0]:
            return 0
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(field[:width]) & unknown
        if size == unknown:
            return 0
        position += 4 + width + size
    return position
