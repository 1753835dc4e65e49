"""Finds where the samples of an uncompressed file end: WAV, RF64, Wave64, AIFF, AU, CAF or NIST SPHERE.

The header states the size of the samples, but a recorder that crashed leaves that size too small. So this module looks
at the bytes after the stated end. They are more audio only if they are not metadata, text, padding or another file.
Metadata is tags and chunks, where a chunk is a name, a size and a body. `pcm_headers.py` parses the headers.
"""

import re

import numpy as np

from accel_asr.data.audio.containers import mpeg
from accel_asr.data.audio.containers.common import (
    ANY_SIGNATURE,
    APE_MARKER,
    HEAD_BYTES,
    ID3V1_BYTES,
    ID3V1_MARKER,
    ID3V2_START,
    TOLERANCE_SECONDS,
    Part,
    UndecodableError,
    find_next_signature,
    skip_id3v2_tags,
)
from accel_asr.data.audio.containers.pcm_headers import MAX_CHUNKS, ChunkLayout, PcmHeader, iterate_chunks, parse_header
from accel_asr.data.audio.sources import ByteView

# Four printable characters, such as "LIST", "cue " or AIFF's copyright chunk "(c) ".
_PLAUSIBLE_CHUNK_NAME = re.compile(rb"[\w(][ -~]{3}")
# The names of the chunks that are known to hold no audio.
_METADATA_CHUNK_NAME = re.compile(
    rb"LIST|list|id3 |ID3 |bext|cue |JUNK|junk|PAD |FLLR|iXML|axml|_PMX|smpl|inst|cart|DISP|fact|PEAK|levl|acid|afsp"
    rb"|MARK|INST|COMT|NAME|AUTH|ANNO|APPL|info|free"
)
_METADATA_START = re.compile(b"|".join([_METADATA_CHUNK_NAME.pattern, ID3V2_START, APE_MARKER, ID3V1_MARKER]))
_MAX_METADATA_BYTES = 1 << 24  # the largest believable metadata chunk, and how far from the end one is looked for
_DATA_CHUNK_NAME = b"data"

_INSPECTED_BLOCK_BYTES = 1 << 16
_TEXT_BYTES = bytes(range(32, 127)) + b"\t\r\n"
_TEXT_BYTES_PER_OTHER_BYTE = 50  # in a text, one byte in this many may be other than ASCII, as for an accented letter

# `_looks_compressed` makes at most this many histograms, one for each byte of a frame (one sample of each channel).
_MAX_INSPECTED_FRAME_BYTES = 24
# A histogram is flat if the standard deviation of its counts is at most this fraction of their mean, plus an allowance
# for chance. The value is a heuristic: with a higher one, more files are refused as "may or may not be audio".
_MAX_RELATIVE_SPREAD = 0.2


def header_covers_all_audio(content: ByteView, head: bytes) -> bool:
    """Returns whether the stated samples reach the end of the file, or are followed only by known metadata chunks.

    `head` is the first bytes of `content`. A header that is not understood is left to the decoder, so the result is
    then True.
    """
    header = parse_header(content, head)
    if header is None:
        return True
    stated_end = header.data_start + header.data_size
    if not header.data_size or stated_end > content.size:
        return False  # the size was never filled in, or the file is cut short
    if content.size - stated_end <= TOLERANCE_SECONDS * header.bytes_per_second:
        return True  # even as audio, what follows would be too short to matter
    if header.size_field is None:
        return False  # the decoder ignores this format's stated size, and would read whatever follows as audio

    alignment = header.layout.alignment
    padding = -header.data_size % alignment
    for chunk in iterate_chunks(content, head, stated_end + padding, header.layout):
        if not _METADATA_CHUNK_NAME.match(chunk.name):
            return False
        remaining_bytes = content.size - chunk.body_start - chunk.body_size
        if 0 <= remaining_bytes < alignment:  # this is the last chunk, and at most its padding follows
            return True
    return False


def find_first_part(content: ByteView) -> Part:
    """Returns the file that `content` starts with, with a corrected header if it holds more audio than it states.

    Raises `UndecodableError` if the bytes after the stated end may or may not be audio.
    """
    header = parse_header(content, content.read(0, HEAD_BYTES))
    if header is None:
        return Part(0, content.size)
    stated_end = header.data_start + header.data_size
    if stated_end >= content.size:
        return Part(0, content.size)

    # libsndfile reads Wave64 and SPHERE to the end of the file, whatever their header says. FFmpeg does so with a WAV
    # that states no samples. Such a file must be cut at its stated end, or its metadata would be decoded as audio.
    decoder_ignores_size = header.size_field is None or not header.data_size
    cut_at_stated_end = Part(0, stated_end, has_wrong_length=True)

    metadata_end = _skip_metadata(content, stated_end, header.layout)
    if metadata_end is not None:  # only metadata or another file follows the samples, so the stated size is right
        if decoder_ignores_size and metadata_end > stated_end:
            return cut_at_stated_end
        return Part(0, metadata_end)

    # The surplus is what lies between the stated end and the closing metadata or the next file.
    content = content.slice(0, find_next_signature(content, stated_end))
    audio_end = _find_closing_metadata(content, stated_end, header.layout)
    surplus = content.slice(stated_end, audio_end)
    if header.data_size:  # after a header that states no samples, any surplus is audio
        if surplus.size <= TOLERANCE_SECONDS * header.bytes_per_second or _is_padding_or_text(surplus):
            return cut_at_stated_end if decoder_ignores_size else Part(0, content.size)
        # The `+ 1` allows for a byte of padding before the chunk's name.
        has_second_data_chunk = _DATA_CHUNK_NAME in surplus.read(0, len(_DATA_CHUNK_NAME) + 1)
        if has_second_data_chunk or _looks_compressed(surplus, header.bytes_per_frame):
            raise UndecodableError(
                f"it holds {surplus.size:,} bytes more than its header says, which may or may not be audio. "
                "Save it again with a program that plays it correctly"
            )
    # The surplus is more audio.
    return Part(0, audio_end, has_wrong_length=True, corrected_header=_correct_header(content, header, surplus.size))


def _correct_header(content: ByteView, header: PcmHeader, surplus_bytes: int) -> bytes:
    """Returns the file's first bytes, up to its size field, with that size raised by `surplus_bytes`.

    The result is empty for a format whose decoder ignores the size.
    """
    field = header.size_field
    if field is None:
        return b""
    original = content.read(0, field.stop)
    size = int.from_bytes(original[field], header.layout.byte_order) + surplus_bytes
    field_bytes = field.stop - field.start
    if size.bit_length() > 8 * field_bytes:
        raise UndecodableError("it holds more audio than its header is able to state. Convert it to FLAC or RF64")
    return original[: field.start] + size.to_bytes(field_bytes, header.layout.byte_order)


def _skip_metadata(content: ByteView, position: int, layout: ChunkLayout) -> int | None:
    """Returns the position after the chunks and tags that start at `position`, or None if those bytes may be audio.

    Samples can look like a chunk by chance. So the bytes count as metadata only if they lead exactly to the end of the
    file, to another file or to a closing tag, or if they include an ID3v2 tag or a chunk with a known name.
    """
    has_known_metadata = False
    for _ in range(MAX_CHUNKS):
        upcoming = content.read(position, HEAD_BYTES)
        # Not every writer pads a chunk to its alignment, so padding is skipped only if it is zeros. Zeros that start a
        # signature, as they do in MP4, belong to the next file.
        padding = -position % layout.alignment
        if not any(upcoming[:padding]) and not ANY_SIGNATURE.match(upcoming):
            position += padding
            upcoming = upcoming[padding:]

        # The metadata ends with `content`, or where another file starts. MP3 and AAC files have no signature.
        if not upcoming or ANY_SIGNATURE.match(upcoming) or mpeg.has_frames_at(content, position):
            return min(position, content.size)
        # Samples can spell the short marker "TAG" by chance, so an ID3v1 tag counts only at the end of a file.
        if upcoming.startswith(ID3V1_MARKER) and _is_end_of_file(content, position + ID3V1_BYTES):
            return position + ID3V1_BYTES
        if upcoming.startswith(APE_MARKER):
            return position  # an APE tag closes the file, and is left out of it
        tag_end = skip_id3v2_tags(content, position)
        if tag_end > position:
            position = tag_end
            has_known_metadata = True
            continue

        # The next bytes are either a chunk or audio. A second "data" chunk would hold samples, so it is not metadata.
        header_bytes = layout.name_bytes + layout.size_bytes
        size_field = upcoming[layout.name_bytes : header_bytes]
        body_size = int.from_bytes(size_field, layout.byte_order) - layout.header_bytes_in_size
        if not _PLAUSIBLE_CHUNK_NAME.match(upcoming) or upcoming.startswith(_DATA_CHUNK_NAME) or body_size < 0:
            break
        if body_size < _MAX_METADATA_BYTES and _METADATA_CHUNK_NAME.match(upcoming):
            has_known_metadata = True
        chunk_end = position + header_bytes + body_size
        if chunk_end > content.size:
            break
        position = chunk_end
    return position if has_known_metadata else None


def _is_end_of_file(content: ByteView, position: int) -> bool:
    """Returns whether `content` ends at `position`, or another file starts there."""
    return position == content.size or ANY_SIGNATURE.match(content.read(position, HEAD_BYTES)) is not None


def _find_closing_metadata(content: ByteView, stated_end: int, layout: ChunkLayout) -> int:
    """Returns the start of the chunks and tags that close the file, or the file's size if it has none."""
    search_start = max(stated_end, content.size - _MAX_METADATA_BYTES)
    for position in content.search(_METADATA_START, search_start):
        metadata_end = _skip_metadata(content, position, layout)
        if metadata_end is None:
            continue
        rest = content.slice(metadata_end, content.size)
        if rest.read(0, len(APE_MARKER)) == APE_MARKER or _is_padding_or_text(rest):
            return position
    return content.size


def _is_padding_or_text(content: ByteView) -> bool:
    """Returns whether the bytes are only text and padding. Padding is zeros, or repeats of the very last byte."""
    last_byte = content.read(max(content.size - 1, 0), 1)
    for position in range(0, content.size, _INSPECTED_BLOCK_BYTES):
        unpadded = content.read(position, _INSPECTED_BLOCK_BYTES).rstrip(last_byte).strip(b"\0")
        other_bytes = unpadded.translate(None, delete=_TEXT_BYTES)
        if len(other_bytes) > len(unpadded) // _TEXT_BYTES_PER_OTHER_BYTE:
            return False
    return True


def _looks_compressed(content: ByteView, bytes_per_frame: int) -> bool:
    """Returns whether the bytes are as evenly distributed as compressed data, such as a picture.

    In audio, the most significant byte of a sample favours a few values. Its place in a frame depends on the format.
    So each place gets its own histogram, of the byte's top four bits, and one uneven histogram means audio.
    """
    top_bits = np.frombuffer(content.read(0, _INSPECTED_BLOCK_BYTES), np.uint8) >> 4
    stride = min(max(bytes_per_frame, 1), _MAX_INSPECTED_FRAME_BYTES)
    for offset in range(stride):
        histogram = np.bincount(top_bits[offset::stride], minlength=16)
        spread_by_chance = 2 * np.sqrt(histogram.mean())  # two standard deviations of a Poisson count
        if histogram.std() > _MAX_RELATIVE_SPREAD * histogram.mean() + spread_by_chance:
            return False
    return True
