"""MP4, M4A and MOV: a row of boxes, of which only the first is `ftyp`."""

from accel_asr.data.audio.containers.common import Part
from accel_asr.data.audio.sources import Content

_QUICKLY_READ_BOXES = 16  # a fragmented file has thousands


def is_plain(content: Content, head: bytes) -> bool:
    return _end(content, _QUICKLY_READ_BOXES) == content.size


def first_part(content: Content) -> Part:
    return Part(0, _end(content, content.size))


def _end(content: Content, most_boxes: int) -> int:
    position = 0
    for _ in range(most_boxes):
        box = content.at(position, 16)
        if position and box[4:8] == b"ftyp":
            break
        size = int.from_bytes(box[:4])
        if size == 1:
            size = int.from_bytes(box[8:])
        if size < 8 or position + size >= content.size:
            return content.size
        position += size
    return position
