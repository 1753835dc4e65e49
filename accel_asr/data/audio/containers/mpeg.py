"""MP3 and AAC (ADTS): a row of frames, each with its own size, rate and channels.

An MP3's first frame may be a Xing or Info table, which holds no audio and gives the number of frames and bytes.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from accel_asr.data.audio.containers.common import ANY_SIGNATURE, HEAD_BYTES, Part, after_id3
from accel_asr.data.audio.sources import Content

SYNC = rb"\xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]"

_SYNC_OR_FILE = re.compile(SYNC + rb"|ID3[\x02-\x04]\x00|" + ANY_SIGNATURE.pattern, re.DOTALL)
_RATES = (44_100, 48_000, 32_000)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # MPEG 1, 2 and 2.5
_LAYER_2_KBITS = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0)
_LAYER_3_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_LOW_RATE_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_AAC_SAMPLES = 1024
_HEADER_BYTES = 6
_TABLE_BYTES = 64
_BLOCK_BYTES = 1 << 16
_LONGEST_MP3_FRAME = 1445
_ID3V1_BYTES = 128
_CONFIRMING_FRAMES = 4
_SLACK_FRAMES = 2  # encoders differ in whether they count the table's own frame


class _Frame(NamedTuple):
    size: int  # in bytes
    samples: int
    format: int  # equal where the codec, the rate and the number of channels are
    table_at: int  # where a table would start, or 0 if the codec has none


class _Table(NamedTuple):
    frames: int
    size: int
    is_constant: bool  # the bit rate


def _frame(header: bytes) -> _Frame | None:
    if len(header) < _HEADER_BYTES or header[0] != 0xFF:
        return None
    if header[1] & 0xF6 != 0xF0:
        return _mp3_frame(header[1], header[2], header[3] >= 0xC0)
    size = int.from_bytes(header[3:6]) >> 5 & 0x1FFF
    if size < 7 or header[2] >> 2 & 15 > 12:
        return None
    return _Frame(size, _AAC_SAMPLES, -1 - (int.from_bytes(header[2:4]) & 0xFDC0), 0)


@lru_cache(maxsize=4096)
def _mp3_frame(second: int, third: int, is_mono: bool) -> _Frame | None:
    version = second >> 3 & 3
    layer = 4 - (second >> 1 & 3)
    rate_code = third >> 2 & 3
    if second < 0xE0 or version == 1 or layer not in (2, 3) or rate_code == 3:
        return None
    if version == 3:
        kbits = (_LAYER_2_KBITS if layer == 2 else _LAYER_3_KBITS)[third >> 4]
        table_at = 21 if is_mono else 36
    else:
        kbits = _LOW_RATE_KBITS[third >> 4]
        table_at = 13 if is_mono else 21
    if not kbits:
        return None
    samples = 576 if layer == 3 and version != 3 else 1152
    size = samples * kbits * 125 // (_RATES[rate_code] // _RATE_DIVISORS[version]) + (third >> 1 & 1)
    return _Frame(size, samples, (second & 0x1E) << 3 | rate_code << 1 | is_mono, table_at)


def _table(start: bytes, frame: _Frame) -> _Table | None:
    name = start[frame.table_at : frame.table_at + 4]
    if name not in (b"Xing", b"Info"):
        return None
    flags, frames, size = (int.from_bytes(start[frame.table_at + place :][:4]) for place in (4, 8, 12))
    return _Table(frames if flags & 1 else 0, size if flags & 3 == 3 else 0, name == b"Info")


def starts_at(content: Content, position: int) -> bool:
    """Whether several frames of one format follow each other there. Any data holds what looks like a single one."""
    formats = set()
    for _ in range(_CONFIRMING_FRAMES):
        frame = _frame(content.at(position, _HEADER_BYTES))
        if frame is None:
            return False
        formats.add(frame.format)
        position += frame.size
    return len(formats) == 1


def is_plain(content: Content, head: bytes) -> bool:
    """Only a table can vouch for a file. A tool that joins files may write one for all, so the format is probed."""
    first = _frame(head)
    table = _table(head, first) if first else None
    if first is None or table is None or not table.size or content.size > table.size + _ID3V1_BYTES:
        return False
    if table.is_constant:
        second = _frame(content.at(first.size, _HEADER_BYTES))
        frame_bytes = second.size + 1 if second else 0
    else:
        frame_bytes = _LONGEST_MP3_FRAME
    if table.size - first.size > (table.frames + _SLACK_FRAMES) * frame_bytes:
        return False
    same_format = _header_pattern(head[1], head[2] & 0x0C, head[3] >= 0xC0)
    last = max(min(table.size, content.size) - _LONGEST_MP3_FRAME, 0)
    return all(same_format.search(content.at(place, _LONGEST_MP3_FRAME)) for place in (last // 2, last))


@lru_cache(maxsize=64)
def _header_pattern(second: int, rate_bits: int, is_mono: bool) -> re.Pattern[bytes]:
    thirds = bytes(byte for byte in range(0x10, 0xF0) if byte & 0x0C == rate_bits)
    fourths = bytes(byte for byte in range(0, 256, 4) if (byte >= 0xC0) == is_mono)
    return re.compile(b"\xff[%s][%s][%s]" % tuple(map(re.escape, (bytes([second, second ^ 1]), thirds, fourths))))


def first_part(content: Content) -> Part:
    head = content.at(0, HEAD_BYTES)
    first = _frame(head)
    assert first is not None
    table = _table(head, first)
    if table is None:
        end, count = _walk(content, 0, first, content.size)
        return Part(0, end, counted_frames=count * first.samples)
    end, count = _walk(content, first.size, first, table.frames or content.size)
    if count >= table.frames - _SLACK_FRAMES > 0 and not _continues(content, end, first):
        return Part(0, end)
    end, count = _walk(content, first.size, first, content.size)
    # The table is wrong, and is left out. A file that is only cut short keeps it, so that the decoder says so.
    return Part(first.size, end, is_corrected=count > table.frames, counted_frames=count * first.samples)


def _continues(content: Content, position: int, first: _Frame) -> bool:
    """Whether a frame there borrows bytes from the ones before it, which the first frame of a file cannot."""
    start = content.at(position, _TABLE_BYTES).ljust(_TABLE_BYTES, b"\0")
    frame = _frame(start)
    if frame is None or frame.format != first.format or not starts_at(content, position):
        return False
    has_checksum = not start[1] & 1
    return _table(start, frame) is None and start[6 if has_checksum else 4] > 0


def _walk(content: Content, position: int, first: _Frame, most: int) -> tuple[int, int]:
    """The end and the number of the frames up to another format, another table or a tag. Damage is passed over."""
    count = 0
    end = last = position  # `last` is where the last frame starts
    while count < most:
        block = content.at(position, _BLOCK_BYTES + _TABLE_BYTES)
        at = 0
        while at < _BLOCK_BYTES and count < most:
            frame = _frame(block[at : at + _HEADER_BYTES])
            if frame is None or frame.format != first.format:
                break
            if block.startswith((b"Xing", b"Info"), at + frame.table_at):
                return position + at, count
            last = position + at
            at += frame.size
            count += 1
        if at:
            position = end = min(position + at, content.size)
            continue
        if position == content.size:
            break
        position, goes_on = _after_damage(content, last + 1, position, first)
        if not goes_on:
            return min(end, position), count
    return end, count


def _after_damage(content: Content, earliest: int, expected: int, first: _Frame) -> tuple[int, bool]:
    """Where something starts again, and whether it is more of the same frames.

    No frame is where one was `expected`. The last may have been cut off, so the search starts inside it.
    """
    for start in content.search(_SYNC_OR_FILE, earliest):
        head = content.at(start, _TABLE_BYTES)
        if (after_tag := after_id3(content, start)) > start:
            frame = _frame(content.at(after_tag, _HEADER_BYTES))
            if not first.table_at and frame and frame.format == first.format:
                return after_tag, True  # FFmpeg skips tags in AAC, which streams carry
            return start, False
        if ANY_SIGNATURE.match(head):
            return start, False
        if (frame := _frame(head)) and starts_at(content, start):
            follows_a_tag = bool(first.table_at) and content.at(expected, 8).startswith((b"TAG", b"APETAGEX"))
            return start, frame.format == first.format and not follows_a_tag
    return content.size, False
