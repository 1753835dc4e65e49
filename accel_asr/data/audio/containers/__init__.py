"""Finds the files that were joined into one, and headers that understate a length. Decoders stop short at both.

Each format's module has two functions. `is_plain` reads a few places, and is true of nearly every ordinary file.
`first_part` may read everything, and says where the file ends that its bytes start with.
"""

import re
from types import ModuleType

from accel_asr.data.audio.containers import flac, matroska, mp4, mpeg, ogg, pcm
from accel_asr.data.audio.containers.common import HEAD_BYTES, SIGNATURES, Part, after_id3
from accel_asr.data.audio.sources import Content

_FORMATS = {"pcm": pcm, "flac": flac, "ogg": ogg, "mp4": mp4, "matroska": matroska, "mpeg": mpeg}
_STARTS = SIGNATURES | {"mpeg": mpeg.SYNC}
_NAMED_START = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), _STARTS[name]) for name in _STARTS), re.DOTALL)
_START_OR_TAG = re.compile(b"|".join([*_STARTS.values(), rb"ID3[\x02-\x04]\x00"]), re.DOTALL)


def _format_of(head: bytes) -> ModuleType | None:
    match = _NAMED_START.match(head)
    return _FORMATS[str(match.lastgroup)] if match else None


def is_plain(content: Content) -> bool:
    """Whether this is one file whose header covers all its audio, or of a format that is not known here."""
    head = content.at(0, HEAD_BYTES)
    has_tag = head.startswith(b"ID3")
    if has_tag:
        content = content.between(after_id3(content, 0), content.size)
        head = content.at(0, HEAD_BYTES)
    module = _format_of(head)
    return module.is_plain(content, head) if module else not has_tag


def split(content: Content) -> list[Part]:
    """The parts in their order, without the tags and the junk between them. Raises `Undecodable`."""
    found = []
    position = 0
    while next_file := _next_file(content, position):
        start, module = next_file
        part = module.first_part(content.between(start, content.size))
        position = start + max(part.end, 1)
        found.append(part._replace(start=start + part.start, end=position))
    return found


def _next_file(content: Content, position: int) -> tuple[int, ModuleType] | None:
    while True:
        for start in content.search(_START_OR_TAG, position):
            if (position := after_id3(content, start)) > start:
                break  # a tag's picture may hold anything, so the search goes on behind it
            module = _format_of(content.at(start, HEAD_BYTES))
            if module and (module is not mpeg or mpeg.starts_at(content, start)):
                return start, module
        else:
            return None
