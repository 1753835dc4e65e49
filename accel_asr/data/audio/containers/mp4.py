"""Finds where an MP4, M4A or MOV file ends.

Such a file is a sequence of boxes, each of which starts with its size and its type. Only the first box of a file has
the type `ftyp`, so a second one marks the start of another file.
That happens when files are joined end to end. This package's `__init__.py` describes the functions of every parser.
"""

from accel_asr.data.audio.containers.common import Part
from accel_asr.data.audio.sources import ByteView

# The fields of a box's header. A box's size includes its header.
_BOX_SIZE = slice(0, 4)
_BOX_TYPE = slice(4, 8)
_LARGE_BOX_SIZE = slice(8, 16)  # present only if the size field holds `_HAS_LARGE_SIZE`
_HAS_LARGE_SIZE = 1
_MIN_BOX_BYTES = 8
_MAX_HEADER_BYTES = 16

_MAX_QUICK_CHECK_BOXES = 16  # a fragmented MP4 has thousands, which are left to `find_first_part`


def header_covers_all_audio(content: ByteView, head: bytes) -> bool:
    """Returns whether the first few boxes reach the end of `content`. `head`, its first bytes, is not needed."""
    return _skip_boxes(content, _MAX_QUICK_CHECK_BOXES) == content.size


def find_first_part(content: ByteView) -> Part:
    """Returns the file that `content` starts with."""
    return Part(0, _skip_boxes(content, max_boxes=content.size))  # no limit: a file has fewer boxes than bytes


def _skip_boxes(content: ByteView, max_boxes: int) -> int:
    """Returns the position after the first file's boxes, or after the first `max_boxes` of them."""
    position = 0
    for _ in range(max_boxes):
        header = content.read(position, _MAX_HEADER_BYTES)
        if position > 0 and header[_BOX_TYPE] == b"ftyp":
            break
        size = int.from_bytes(header[_BOX_SIZE])
        if size == _HAS_LARGE_SIZE:
            size = int.from_bytes(header[_LARGE_BOX_SIZE])
        # A size of 0 means "to the end of the file". Any other size below the minimum is damage.
        if size < _MIN_BOX_BYTES or position + size >= content.size:
            return content.size
        position += size
    return position
