"""Ogg: pages, each with its stream's serial number and a count. In a chain, a new stream follows the last."""

import re

from accel_asr.data.audio.containers.common import Part
from accel_asr.data.audio.sources import Content

_PAGE = b"OggS\x00"
_FIRST_PAGE = b"OggS\x00\x02"
_ANY_PAGE = re.compile(_PAGE)
_HEADER_BYTES = 27
_LONGEST_PAGE = _HEADER_BYTES + 255 + 255 * 255
_SEARCHED_BYTES = 1 << 15  # a file this small is searched faster than it is probed
_USUAL_PAGE = 1 << 13


def is_plain(content: Content, head: bytes) -> bool:
    if content.size <= _SEARCHED_BYTES:
        return content.at(1, content.size).rfind(_FIRST_PAGE) < 0
    # Joined streams may share a serial number, but each counts its pages from 0. Where the distance from the start
    # doubles, a count that began again in between has not yet caught up.
    later = _page_before(content, content.size)
    position = content.size
    while later[14:18] == head[14:18]:
        position //= 2
        if position < _SEARCHED_BYTES:
            has_join = content.at(1, position + _HEADER_BYTES).rfind(_FIRST_PAGE) >= 0
            return not has_join and _rises(_page_before(content, position), later)
        page = _page_before(content, position)
        if not _rises(page, later):
            return False
        later = page
    return False


def _rises(page: bytes, later: bytes) -> bool:
    """Whether the count has grown by half, where twice the bytes would make it about double."""
    return 1.5 * (int.from_bytes(page[18:22], "little") - 1) < int.from_bytes(later[18:22], "little") - 1


def _page_before(content: Content, position: int) -> bytes:
    """The header of the last page that starts before `position`, or nothing."""
    for reach in (_USUAL_PAGE, _LONGEST_PAGE):
        block = content.at(max(position - reach, 0), min(reach, position) + _HEADER_BYTES)
        if (start := block.rfind(_PAGE, 0, -_HEADER_BYTES + len(_PAGE))) >= 0:
            return block[start : start + _HEADER_BYTES]
    return b""


def first_part(content: Content) -> Part:
    position = 0
    has_data = False  # the streams of a video start together, with a first page each
    while len(page := content.at(position, _HEADER_BYTES + 255)) >= _HEADER_BYTES:
        if not page.startswith(_PAGE):
            break
        if page.startswith(_FIRST_PAGE) and has_data:
            return Part(0, position)
        has_data = not page.startswith(_FIRST_PAGE)
        sizes = page[_HEADER_BYTES : _HEADER_BYTES + page[26]]
        end = position + _HEADER_BYTES + len(sizes) + sum(sizes)
        if content.at(end, len(_PAGE)) != _PAGE:  # a tag follows, or the page was cut off
            end = next(content.search(_ANY_PAGE, position + 1), end)
        position = end
    return Part(0, min(position, content.size))
