"""WAV, RF64, Wave64, AIFF, AU, CAF and SPHERE: a header with the size of the samples, which may be too small.

What follows the stated samples is more audio only if it is not chunks, tags, text, padding or another file.
"""

import re
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from accel_asr.data.audio.containers import mpeg
from accel_asr.data.audio.containers.common import (
    ANY_SIGNATURE,
    HEAD_BYTES,
    TOLERANCE_SECONDS,
    Part,
    Undecodable,
    after_id3,
    next_signature,
)
from accel_asr.data.audio.sources import Content

_CHUNK_NAME = re.compile(rb"[\w(][ -~]{3}")
_METADATA_NAMES = (
    rb"LIST|list|id3 |ID3 |bext|cue |JUNK|junk|PAD |FLLR|iXML|axml|_PMX|smpl|inst|cart|DISP|fact|PEAK|levl|acid|afsp"
    rb"|MARK|INST|COMT|NAME|AUTH|ANNO|APPL|info|free"
)
_METADATA_NAME = re.compile(_METADATA_NAMES)
_METADATA = re.compile(_METADATA_NAMES + rb"|ID3[\x02-\x04]\x00|APETAGEX|TAG")
_TEXT = bytes(range(32, 127)) + b"\t\r\n"
_SPHERE_FIELD = re.compile(rb"\n(sample_count|sample_n_bytes|channel_count|sample_rate) -\w+ (\d{1,15})")
_MOST_CHUNKS = 1000
_JUDGED_BYTES = 1 << 16
_MOST_METADATA_BYTES = 1 << 24


class _Style(NamedTuple):
    """How a format writes its chunks."""

    order: Literal["little", "big"]
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    counted_header: int = 0  # the bytes of a chunk's own header that its size includes


_RIFF = _Style("little")
_IFF = _Style("big")
_WAVE64 = _Style("little", 16, 8, 8, 24)
_CAF = _Style("big", 4, 8, 1)


class _Header(NamedTuple):
    start: int  # of the samples
    size: int  # as stated
    bytes_per_second: float
    block: int  # the bytes of one sample of each channel
    style: _Style
    size_field: range  # its bytes in the file; empty where the decoder does not read it

    @property
    def slack(self) -> float:
        return TOLERANCE_SECONDS * self.bytes_per_second


def is_plain(content: Content, head: bytes) -> bool:
    header = _header(content, head)
    if header is None:
        return True
    end = header.start + header.size
    if not header.size or end > content.size:
        return False
    if content.size - end <= header.slack:
        return True
    if not header.size_field:
        return False
    style = header.style
    for name, body, size in _chunks(content, head, end + -header.size % style.alignment, style):
        if not _METADATA_NAME.match(name):
            break
        if 0 <= content.size - body - size < style.alignment:
            return True
    return False


def first_part(content: Content) -> Part:
    header = _header(content, content.at(0, HEAD_BYTES))
    if header is None or header.start + header.size >= content.size:
        return Part(0, content.size)
    stated_end = header.start + header.size
    # libsndfile reads some formats to the end of the file, whatever their header says, and FFmpeg an empty WAV.
    is_read_to_the_end = not header.size_field or not header.size
    if (end := _after_metadata(content, stated_end, header.style)) is not None:
        return Part(0, stated_end, is_corrected=True) if is_read_to_the_end and end > stated_end else Part(0, end)

    content = content.between(0, next_signature(content, stated_end))
    audio_end = _audio_end(content, stated_end, header.style)
    surplus = content.between(stated_end, audio_end)
    if header.size and (surplus.size <= header.slack or _is_padding_or_text(surplus)):
        return Part(0, stated_end, is_corrected=True) if is_read_to_the_end else Part(0, content.size)
    if header.size and (b"data" in surplus.at(0, 5) or _is_random(surplus, header.block)):
        raise Undecodable(
            f"it holds {surplus.size:,} bytes more than its header says, which may or may not be audio. "
            "Write it again with a tool that plays it rightly"
        )
    return Part(0, audio_end, is_corrected=True, header=_corrected(content, header, surplus.size))


def _corrected(content: Content, header: _Header, surplus: int) -> bytes:
    field = header.size_field
    if not field:
        return b""
    start = content.at(0, field.stop)
    size = int.from_bytes(start[field.start :], header.style.order) + surplus
    if size >> 8 * len(field):
        raise Undecodable("it holds more audio than its header says, or can say. Convert it to FLAC or RF64")
    return start[: field.start] + size.to_bytes(len(field), header.style.order)


def _after_metadata(content: Content, position: int, style: _Style) -> int | None:
    """Where the file ends, if only chunks and tags follow `position`."""
    is_certain = False
    for _ in range(_MOST_CHUNKS):
        # Not every writer pads a chunk to its alignment.
        ahead = content.at(position, HEAD_BYTES)
        padding = -position % style.alignment
        if not any(ahead[:padding]) and not ANY_SIGNATURE.match(ahead):
            position += padding
            ahead = ahead[padding:]
        if not ahead or ANY_SIGNATURE.match(ahead) or mpeg.starts_at(content, position):
            return min(position, content.size)
        if ahead.startswith(b"TAG") and _ends_at(content, position + 128):
            return position + 128
        if ahead.startswith(b"APETAGEX"):
            return position
        if (after_tag := after_id3(content, position)) > position:
            position = after_tag
            is_certain = True
            continue
        body = position + style.name_bytes + style.size_bytes
        size = int.from_bytes(ahead[style.name_bytes :][: style.size_bytes], style.order) - style.counted_header
        if not _CHUNK_NAME.match(ahead) or ahead.startswith(b"data") or size < 0:
            break
        is_certain |= size < _MOST_METADATA_BYTES and _METADATA_NAME.match(ahead) is not None
        if body + size > content.size:
            break
        position = body + size
    return position if is_certain else None


def _ends_at(content: Content, position: int) -> bool:
    return position == content.size or ANY_SIGNATURE.match(content.at(position, HEAD_BYTES)) is not None


def _audio_end(content: Content, stated_end: int, style: _Style) -> int:
    """Where the chunks and tags start that end the file."""
    for position in content.search(_METADATA, max(stated_end, content.size - _MOST_METADATA_BYTES)):
        end = _after_metadata(content, position, style)
        if end is None:
            continue
        if content.at(end, 8) == b"APETAGEX" or _is_padding_or_text(content.between(end, content.size)):
            return position
    return content.size


def _is_padding_or_text(content: Content) -> bool:
    blocks = (content.at(position, _JUDGED_BYTES) for position in range(0, content.size, _JUDGED_BYTES))
    filler = content.at(max(content.size - 1, 0), 1)
    stripped = (block.rstrip(filler).strip(b"\0") for block in blocks)
    # A text may have a few letters beyond ASCII.
    return all(len(block.translate(None, _TEXT)) <= len(block) // 50 for block in stripped)


def _is_random(content: Content, block: int) -> bool:
    """Whether it is like compressed data. In audio, the highest byte of a sample favours some values."""
    values = np.frombuffer(content.at(0, _JUDGED_BYTES), np.uint8) >> 4
    lanes = min(max(block, 1), 24)
    for lane in range(lanes):
        counts = np.bincount(values[lane::lanes], minlength=16)
        if counts.std() > 0.2 * counts.mean() + 2 * np.sqrt(counts.mean()):
            return False
    return True


def _chunks(content: Content, head: bytes, position: int, style: _Style) -> Iterator[tuple[bytes, int, int]]:
    """The name of each, and the start and the size of its body."""
    order, name_bytes, size_bytes, alignment, counted_header = style
    for _ in range(_MOST_CHUNKS):
        body = position + name_bytes + size_bytes
        start = head[position:body] if body <= len(head) else content.at(position, body - position)
        size = max(int.from_bytes(start[name_bytes:], order) - counted_header, 0)
        if not start:
            return
        yield start[:4], body, size
        position = body + size + -size % alignment


def _header(content: Content, head: bytes) -> _Header | None:
    """None if it is not understood, which the decoder will then say."""
    try:
        return _HEADER_READERS[head[:4]](content, head)
    except (struct.error, KeyError, ValueError, OverflowError):
        return None


def _wav_header(content: Content, head: bytes) -> _Header | None:
    style = {b"RIFX": _IFF, b"riff": _WAVE64}.get(head[:4], _RIFF)
    bytes_per_second = block = 0
    for name, body, size in _chunks(content, head, 40 if style is _WAVE64 else 12, style):
        if name == b"fmt ":
            fields = head[body : body + 14] if body + 14 <= len(head) else content.at(body, 14)
            bytes_per_second, block = struct.unpack(">8xIH" if style is _IFF else "<8xIH", fields)
        elif name == b"data" and head.startswith(b"RF64"):
            return _Header(body, int.from_bytes(head[28:36], "little"), bytes_per_second, block, style, range(28, 36))
        elif name == b"data":
            field = range(0) if style is _WAVE64 else range(body - 4, body)
            return _Header(body, size, bytes_per_second, block, style, field)
    return None


def _aiff_header(content: Content, head: bytes) -> _Header | None:
    rate = block = 0
    for name, body, size in _chunks(content, head, 12, _IFF):
        if name == b"COMM":
            channels, bits, exponent, mantissa = struct.unpack(">H4xHHQ", content.at(body, 18))
            rate = mantissa * 2.0 ** (exponent - 16383 - 63)
            block = channels * ((bits + 7) // 8)
        elif name == b"SSND":
            return _Header(body, size, rate * block, block, _IFF, range(body - 4, body))
    return None


def _au_header(content: Content, head: bytes) -> _Header:
    style = _IFF if head.startswith(b".snd") else _RIFF
    start, size, encoding, rate, channels = struct.unpack_from(">5I" if style is _IFF else "<5I", head, 4)
    block = channels * {3: 2, 4: 3, 5: 4, 6: 4, 7: 8}.get(encoding, 1)
    return _Header(start, size, rate * block, block, style, range(8, 12))


def _caf_header(content: Content, head: bytes) -> _Header | None:
    rate, block = struct.unpack_from(">d8xI", head, 20)
    for name, body, size in _chunks(content, head, 8, _CAF):
        if name == b"data":
            return _Header(body, size, rate * block, block, _CAF, range(body - 8, body))
    return None


def _sphere_header(content: Content, head: bytes) -> _Header:
    fields = {name: int(value) for name, value in _SPHERE_FIELD.findall(content.at(0, 1024))}
    block = fields[b"sample_n_bytes"] * fields[b"channel_count"]
    size = fields[b"sample_count"] * block
    return _Header(abs(int(head[8:16])), size, fields[b"sample_rate"] * block, block, _RIFF, range(0))


_HEADER_READERS = {
    **dict.fromkeys([b"RIFF", b"RIFX", b"RF64", b"riff"], _wav_header),
    **dict.fromkeys([b".snd", b"dns."], _au_header),
    b"FORM": _aiff_header,
    b"caff": _caf_header,
    b"NIST": _sphere_header,
}
