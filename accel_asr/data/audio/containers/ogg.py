"""Finds where an Ogg file (Vorbis or Opus) ends.

An Ogg file is a sequence of pages. Each page's header has the serial number of its stream, and a page number that
counts from 0 in that stream. Where files were joined, the first page of a new stream follows the pages of the last.
"""

import re

from accel_asr.data.audio.containers.common import Part
from accel_asr.data.audio.sources import ByteView

_PAGE_START = b"OggS\x00"  # the marker and the version
_FIRST_PAGE_START = _PAGE_START + b"\x02"  # with the flag for the first page of a stream
_PAGE_START_PATTERN = re.compile(_PAGE_START)

# The fields of a page's header. The header is followed by one byte for the size of each segment, then by the segments.
# A segment is Ogg's word for a run of up to 255 bytes of the page's body.
_SERIAL_NUMBER = slice(14, 18)
_PAGE_NUMBER = slice(18, 22)
_SEGMENT_COUNT_OFFSET = 26
_HEADER_BYTES = 27
_MAX_SEGMENTS = 255
_MAX_SEGMENT_BYTES = 255

_MAX_PAGE_BYTES = _HEADER_BYTES + _MAX_SEGMENTS + _MAX_SEGMENTS * _MAX_SEGMENT_BYTES
_USUAL_PAGE_BYTES = 1 << 13
_MAX_SEARCHED_BYTES = 1 << 15  # up to this size, searching every byte is faster than probing
# Twice as far into one stream, the page number is about double. This is below 2 because pages vary in size. A single
# stream that still falls short of it only gets the slow check, `find_first_part`.
_MIN_PAGE_NUMBER_GROWTH = 1.5


def header_covers_all_audio(content: ByteView, head: bytes) -> bool:
    """Returns whether this is a single stream, judging from a few pages. `head` is the first bytes of `content`.

    Joined streams may share a serial number, but each numbers its pages from 0. So this compares the pages at the end,
    at half of the file, at a quarter, and so on. If a new stream starts between two of those pages, the number of the
    later page is too low.
    """
    if content.size <= _MAX_SEARCHED_BYTES:
        return not _has_second_stream(content, content.size)
    position = content.size
    later_header = _find_page_header_before(content, position)
    while later_header[_SERIAL_NUMBER] == head[_SERIAL_NUMBER]:
        position //= 2
        header = _find_page_header_before(content, position)
        if not _has_page_number_grown(header, later_header):
            return False
        if position < _MAX_SEARCHED_BYTES:
            # What is left before `position` is small enough to search byte by byte.
            return not _has_second_stream(content, position + _HEADER_BYTES)
        later_header = header
    return False  # a page has another serial number than the first page, or no page was found


def find_first_part(content: ByteView) -> Part:
    """Returns the file that `content` starts with. It ends where a stream starts after pages of data."""
    position = 0
    follows_data = False  # the streams of a video start together, so several first pages in a row are one file
    while True:
        page = content.read(position, _HEADER_BYTES + _MAX_SEGMENTS)
        if len(page) < _HEADER_BYTES or not page.startswith(_PAGE_START):
            return Part(0, min(position, content.size))
        is_first_page = page.startswith(_FIRST_PAGE_START)
        if is_first_page and follows_data:
            return Part(0, position)
        follows_data = not is_first_page

        segment_sizes = page[_HEADER_BYTES : _HEADER_BYTES + page[_SEGMENT_COUNT_OFFSET]]
        next_page = position + _HEADER_BYTES + len(segment_sizes) + sum(segment_sizes)
        if content.read(next_page, len(_PAGE_START)) != _PAGE_START:  # a tag follows, or this page was cut off
            next_page = next(content.search(_PAGE_START_PATTERN, position + 1), next_page)
        position = next_page


def _has_second_stream(content: ByteView, searched_bytes: int) -> bool:
    """Returns whether another stream's first page lies in the `searched_bytes` that follow the file's first byte."""
    # Byte 0 is skipped because the first stream starts there. On compressed data, `rfind` is faster than `in`.
    return content.read(1, searched_bytes).rfind(_FIRST_PAGE_START) >= 0


def _has_page_number_grown(header: bytes, later_header: bytes) -> bool:
    """Returns whether a page that is twice as far into the file has a number that fits the same stream."""
    # The first two pages hold the codec's headers, so the audio starts after page 1.
    audio_pages = int.from_bytes(header[_PAGE_NUMBER], "little") - 1
    later_audio_pages = int.from_bytes(later_header[_PAGE_NUMBER], "little") - 1
    return later_audio_pages > _MIN_PAGE_NUMBER_GROWTH * audio_pages


def _find_page_header_before(content: ByteView, position: int) -> bytes:
    """Returns the header of the last page that starts before `position`, or empty bytes if there is none."""
    for search_bytes in (_USUAL_PAGE_BYTES, _MAX_PAGE_BYTES):
        data = content.read(max(position - search_bytes, 0), min(search_bytes, position) + _HEADER_BYTES)
        # The negative end stops the search short of the end of `data`, so that the whole header of a match is in it.
        start = data.rfind(_PAGE_START, 0, len(_PAGE_START) - _HEADER_BYTES)
        if start >= 0:
            return data[start : start + _HEADER_BYTES]
    return b""
