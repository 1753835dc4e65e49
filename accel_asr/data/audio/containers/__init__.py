"""Parses the headers of audio files, to find where their audio really ends.

Decoders silently stop short on two kinds of file: several files that were joined end to end (as by `cat`), and a file
whose header understates its length. This package finds both without decoding any audio. Start with the two functions
below. `common.py` has what the parsers share, and every other module parses one family of formats with two functions:

- `header_covers_all_audio(content, head)` is a quick check that reads a few places. `head` is the first bytes of
  `content`. True means that the file can go straight to a decoder. False means only that it needs the slow check.
- `find_first_part(content)` is the slow check, and may read everything. It returns the `Part`, or range of bytes, of
  the file that `content` starts with.

To add a format, write such a module, and add it to `_PARSERS` below and to `common.SIGNATURES`, which holds the magic
bytes that each format starts with.
"""

import re
from types import ModuleType

from accel_asr.data.audio.containers import flac, matroska, mp4, mpeg, ogg, pcm
from accel_asr.data.audio.containers.common import HEAD_BYTES, ID3V2_START, SIGNATURES, Part, skip_id3v2_tags
from accel_asr.data.audio.sources import ByteView

_PARSERS = {"pcm": pcm, "flac": flac, "ogg": ogg, "mp4": mp4, "matroska": matroska, "mpeg": mpeg}
# A match of `SIGNATURES` proves that a file starts. MPEG (MP3 and AAC) starts with only a two-byte sync word, which
# any data holds by chance. So a search must confirm a match of MPEG with `mpeg.has_frames_at`.
_FILE_STARTS = SIGNATURES | {"mpeg": mpeg.FRAME_SYNC}
# This pattern has one group for each format, named like its key in `_PARSERS`.
_NAMED_FILE_START = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), pattern) for name, pattern in _FILE_STARTS.items()), re.DOTALL
)
_FILE_OR_TAG_START = re.compile(b"|".join([*_FILE_STARTS.values(), ID3V2_START]), re.DOTALL)


def header_covers_all_audio(content: ByteView) -> bool:
    """Returns whether this is a single file whose header covers all its audio, judging from a few places.

    A format that has no parser here is left to the decoder, so the result is True. The exception is unknown bytes after
    an ID3 tag. They may be junk in front of MP3 frames, which only the slow check finds, so the result is False.
    """
    head = content.read(0, HEAD_BYTES)
    has_tag = head.startswith(b"ID3")
    if has_tag:
        content = content.slice(skip_id3v2_tags(content, 0), content.size)
        head = content.read(0, HEAD_BYTES)
    parser = _find_parser(head)
    if parser is None:
        return not has_tag
    return parser.header_covers_all_audio(content, head)


def split_into_parts(content: ByteView) -> list[Part]:
    """Returns the files that `content` consists of, in order, without the tags and the junk between them.

    Raises `UndecodableError` if it cannot tell where the audio of one of the files ends.
    """
    parts = []
    position = 0
    while next_file := _find_next_file(content, position):
        start, parser = next_file
        part = parser.find_first_part(content.slice(start, content.size))
        position = start + max(part.end, 1)  # always advance, even past an empty part
        # The parser counted from `start`, and the result counts from the start of `content`.
        parts.append(part._replace(start=start + part.start, end=position))
    return parts


def _find_parser(head: bytes) -> ModuleType | None:
    """Returns the module that parses a file with these first bytes, or None for an unknown format."""
    match = _NAMED_FILE_START.match(head)
    return _PARSERS[str(match.lastgroup)] if match else None


def _find_next_file(content: ByteView, position: int) -> tuple[int, ModuleType] | None:
    """Returns the start and the parser of the first file at or after `position`, or None if there is none."""
    candidates = content.search(_FILE_OR_TAG_START, position)
    while (start := next(candidates, None)) is not None:
        tag_end = skip_id3v2_tags(content, start)
        if tag_end > start:
            # A cover picture in a tag may hold any bytes, so the search starts again after the tag.
            candidates = content.search(_FILE_OR_TAG_START, tag_end)
            continue
        parser = _find_parser(content.read(start, HEAD_BYTES))
        if parser is mpeg and not mpeg.has_frames_at(content, start):  # the sync word occurred by chance
            continue
        if parser is not None:
            return start, parser
    return None
