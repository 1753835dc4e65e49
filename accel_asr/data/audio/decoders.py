"""Choosing the decoder for an utterance's file: libsndfile, FFmpeg, or one for each of its parts."""

import io
import re
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import IO

import soundfile

from accel_asr.data.audio import containers as parts
from accel_asr.data.audio.containers.common import TOLERANCE_SECONDS, Part, Undecodable, after_id3
from accel_asr.data.audio.ffmpeg import Container
from accel_asr.data.audio.joined import JoinedReader, Shape, Timeline
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.audio.reader import Reader, SoundFileReader
from accel_asr.data.audio.sources import Content, Source
from accel_asr.data.utterance import Utterance

_SHORT_WAV = re.compile(r"Bytes/sec +: (\d+).*\ndata : (\d+) \(should be (\d+)\)", re.DOTALL)
_PLACEHOLDER_BYTES = 2**30 - 2**16  # programs that write a WAV into a pipe give it at least this size
_LONGEST_EMPTY_WAV = 1000


@dataclass
class _Layout:
    """What only a pass through the whole file tells."""

    parts: list[Part] | None = None
    timeline: Timeline | None = None


@lru_cache(maxsize=2048)
def _kept_layout(version: int) -> _Layout:
    """Without it, reading a recording in pieces would take quadratic time."""
    return _Layout()


def open_reader(utterance: Utterance, source: Source, will_seek: bool) -> Reader:
    """Raises `Undecodable`, `OSError` or `soundfile.LibsndfileError`."""
    content = source.content
    if parts.is_plain(content):
        reader = _reader(source.file, content, will_seek, is_plain=True)
        # Only FFmpeg recognises frames that follow junk, as in a recording of a stream.
        if not reader.is_counted:
            return reader
        source.file.seek(0)

    layout = _kept_layout(content.version) if content.version else _Layout()
    if layout.parts is None:
        layout.parts = parts.split(content)
    if len(layout.parts) > 1:
        if layout.timeline is None:
            layout.timeline = Timeline([_shape(content, part) for part in layout.parts])
        return _joined(utterance, content, layout.parts, layout.timeline, will_seek)
    if layout.parts and layout.parts[0].is_corrected:
        return _corrected(utterance, source, layout.parts[0], will_seek)
    counted_frames = layout.parts[0].counted_frames if layout.parts else 0
    return _reader(source.file, content, will_seek, counted_frames=counted_frames)


def _reader(
    raw: IO[bytes], content: Content, will_seek: bool, is_plain: bool = False, counted_frames: int = 0
) -> Reader:
    """For one file, as its header describes it."""
    try:
        file = soundfile.SoundFile(raw.fileno() if type(raw) is io.FileIO else raw, closefd=False)
    except soundfile.LibsndfileError:
        return Container(raw, content.version)
    if is_plain and not will_seek:  # the usual case, and `file.format` is slow
        return SoundFileReader(file, content.version)

    kind = file.format
    if kind == "WAV" and not is_plain:
        # Its writer could not go back to fill in the size.
        if not file.frames and content.size > _LONGEST_EMPTY_WAV:
            return Container(raw, content.version)
        if sizes := _SHORT_WAV.search(file.extra_info):
            rate, stated, held = map(int, sizes.groups())
            if held + TOLERANCE_SECONDS * rate < stated < _PLACEHOLDER_BYTES:
                raise OSError(0, "it is cut short, and holds less audio than its header says")
    # Without a table libsndfile guesses the length, and reads no further.
    tolerance = TOLERANCE_SECONDS * file.samplerate
    if kind == "MP3" and abs(counted_frames - file.frames) > tolerance / 2 and not is_plain and _lacks_table(content):
        position = raw.tell()
        counted = Container(raw, content.version)
        if abs(counted.frames - file.frames) > tolerance:
            return counted
        raw.seek(position)
    if kind == "MP3" and will_seek:  # libsndfile seeks by reading from the start, and prints errors when it lands
        return Container(raw, content.version, file.frames)
    return SoundFileReader(file, content.version)


def _lacks_table(mp3: Content) -> bool:
    start = mp3.at(after_id3(mp3, 0), 64)
    return b"Xing" not in start and b"Info" not in start


def _part_reader(content: Content, part: Part, will_seek: bool) -> Reader:
    content = content.between(part.start, part.end).with_header(part.header)
    if part.counted_frames:
        return Container(content.as_file(), content.version)
    return _reader(content.as_file(), content, will_seek)


def _shape(content: Content, part: Part) -> Shape:
    try:
        with closing(_part_reader(content, part, will_seek=False)) as reader:
            return Shape(reader.samplerate, reader.channels, reader.frames)
    except Undecodable as error:
        where = f"the one at byte {part.start:,} is damaged"
        raise Undecodable(f"it is several files joined end to end, and {where} ({error})") from None


def _ends_within(utterance: Utterance, reader: Reader | Shape) -> bool:
    """Whether it is a segment that this reader has all of."""
    if utterance.offset is None or utterance.duration is None or (utterance.channel or 0) >= reader.channels:
        return False
    return round(utterance.offset * reader.samplerate) + round(utterance.duration * reader.samplerate) <= reader.frames


def _corrected(utterance: Utterance, source: Source, part: Part, will_seek: bool) -> Reader:
    """For a file whose audio does not end where its header, or its decoder, says."""
    reader = _part_reader(source.content, part, will_seek)
    try:
        stated = _reader(source.file, source.content, will_seek)
    except (Undecodable, OSError):
        stated = None
    # The decoders find the true length of some formats by themselves.
    if stated is not None and stated.frames == reader.frames:
        return stated
    if stated is None:
        reader.quirks |= Quirk.UNDERSTATED
    elif not (_ends_within(utterance, stated) and _ends_within(utterance, reader)):
        has_trailer = stated.frames > reader.frames and part.end < source.content.size
        reader.quirks |= Quirk.TRAILER if has_trailer else Quirk.UNDERSTATED
    return reader


def _joined(utterance: Utterance, content: Content, found: list[Part], timeline: Timeline, will_seek: bool) -> Reader:
    if _ends_within(utterance, timeline.shapes[0]) and not found[0].is_corrected:
        return _part_reader(content, found[0], will_seek)
    return JoinedReader(timeline, lambda number: _part_reader(content, found[number], will_seek))
