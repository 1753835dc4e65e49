"""Chooses the reader for an utterance's audio.

A file whose header covers all its audio goes to libsndfile, or to FFmpeg if libsndfile cannot read it. Any other file
may be several files joined end to end, or have a header that states the wrong length. `containers` first splits it into
parts, which are ranges of bytes that a decoder can read by themselves.

Everywhere here, `will_seek` says that the caller is going to decode a segment, and not the whole file. A quirk is a
flag that tells the user what was unusual about the file (see `quirks.py`).
"""

import io
import logging
import re
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import IO

import soundfile

from accel_asr.data.audio import containers
from accel_asr.data.audio.containers import mpeg
from accel_asr.data.audio.containers.common import TOLERANCE_SECONDS, Part, UndecodableError
from accel_asr.data.audio.ffmpeg import FFmpegReader
from accel_asr.data.audio.joined import JoinedReader, PartInfo, Timeline
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.audio.reader import Reader, SoundFileReader
from accel_asr.data.audio.sources import ByteView, Source
from accel_asr.data.utterance import Utterance

logger = logging.getLogger(__name__)

# For a WAV that is shorter than it states, libsndfile logs lines like "Bytes/sec     : 32000" and later
# "data : 64000 (should be 8956)". The groups are the bytes per second, the stated size and the true size.
_TRUNCATED_WAV_LOG = re.compile(r"Bytes/sec +: (\d+).*\ndata : (\d+) \(should be (\d+)\)", re.DOTALL)
# A program that writes a WAV into a pipe cannot go back to fill in the size. It states 0, or a huge placeholder that
# differs between programs, such as 2**32 - 1. Any size from this one (just under 1 GiB) up counts as a placeholder.
_MIN_PLACEHOLDER_BYTES = 2**30 - 2**16
_MAX_EMPTY_WAV_BYTES = 1000  # a WAV that states no samples is believed if it is this small: little but a header


@dataclass
class _PartsCache:
    """What a pass through a whole file has found. Each field is None until it is first needed."""

    parts: list[Part] | None = None
    timeline: Timeline | None = None


@lru_cache(maxsize=2048)
def _get_parts_cache(cache_key: int) -> _PartsCache:
    """Returns the object that all readers of the same bytes share.

    Without it, every segment of a recording would make its own pass through the file, which takes quadratic time.
    """
    return _PartsCache()


def open_reader(utterance: Utterance, source: Source, will_seek: bool) -> Reader:
    """Returns a reader for the whole recording that `source` holds.

    Raises `UndecodableError`, `OSError` or `soundfile.LibsndfileError`.
    """
    content = source.content
    if containers.header_covers_all_audio(content):
        reader = _open_file(source.file, content, will_seek, is_header_verified=True)
        if not reader.must_count_packets:
            return reader
        # FFmpeg has found MP3 or AAC packets after junk, as in a recording of a broadcast. The quick check took them
        # for an unknown format, so the file is split into parts after all, like any other MP3 that states no length.
        source.file.seek(0)

    cache = _get_parts_cache(content.cache_key) if content.cache_key else _PartsCache()
    if cache.parts is None:
        cache.parts = containers.split_into_parts(content)
    parts = cache.parts
    if not parts:  # no parser knows the format, so it is left to the decoders
        return _open_file(source.file, content, will_seek)
    if len(parts) == 1:
        if parts[0].has_wrong_length:
            return _open_with_corrected_length(utterance, source, parts[0], will_seek)
        return _open_file(source.file, content, will_seek, counted_samples=parts[0].counted_samples)

    if cache.timeline is None:
        logger.debug("%s has %d parts, which are read as one recording.", utterance.name, len(parts))
        cache.timeline = Timeline([_measure_part(content, part) for part in parts])
    if _contains_segment(cache.timeline.parts[0], utterance) and not parts[0].has_wrong_length:
        # A decoder alone would read this segment correctly, since it lies within the first part. So it gets no quirk.
        return _open_part(content, parts[0], will_seek)
    return JoinedReader(cache.timeline, lambda index: _open_part(content, parts[index], will_seek))


def _open_file(
    file: IO[bytes], content: ByteView, will_seek: bool, is_header_verified: bool = False, counted_samples: int = 0
) -> Reader:
    """Returns a reader for a single file, as its header describes it.

    `file` and `content` are the same bytes. `is_header_verified` says that the header is known to be right.
    `counted_samples` is the length of an MP3 according to its frame headers, or 0 if they were not counted.
    """
    try:
        # Given a descriptor, libsndfile reads the file itself instead of calling back into Python.
        sound_file = soundfile.SoundFile(file.fileno() if type(file) is io.FileIO else file, closefd=False)
    except soundfile.LibsndfileError:
        return FFmpegReader(file, content.cache_key)
    if is_header_verified and not will_seek:  # this is the usual case, and looking up `sound_file.format` is slow
        return SoundFileReader(sound_file, content.cache_key)

    file_format = sound_file.format
    if file_format == "WAV" and not is_header_verified:
        if not sound_file.frames and content.size > _MAX_EMPTY_WAV_BYTES:
            # The size was never filled in. libsndfile finds no samples then, but FFmpeg reads to the end of the file.
            return FFmpegReader(file, content.cache_key)
        _check_wav_is_complete(sound_file)

    if file_format == "MP3":
        # For an MP3 without a Xing or Info table, libsndfile guesses the length and reads no further than its guess.
        # FFmpeg takes over if its own count differs from that guess by more than the tolerance. FFmpeg counts slowly,
        # so it is asked only if `counted_samples` already casts doubt on the guess. That first test uses half the
        # tolerance, which leaves room for `counted_samples` and FFmpeg's count to differ a little.
        tolerance_frames = TOLERANCE_SECONDS * sound_file.samplerate
        is_guess_doubtful = abs(counted_samples - sound_file.frames) > tolerance_frames / 2
        if is_guess_doubtful and not is_header_verified and not mpeg.has_xing_table(content):
            libsndfile_position = file.tell()  # both decoders read from the same open file
            ffmpeg_reader = FFmpegReader(file, content.cache_key)
            if abs(ffmpeg_reader.frames - sound_file.frames) > tolerance_frames:
                return ffmpeg_reader
            file.seek(libsndfile_position)
        if will_seek:  # libsndfile seeks in an MP3 by decoding from the start, and prints errors when it arrives
            return FFmpegReader(file, content.cache_key, known_frames=sound_file.frames)
    return SoundFileReader(sound_file, content.cache_key)


def _check_wav_is_complete(sound_file: soundfile.SoundFile) -> None:
    """Raises `OSError` if a WAV holds less audio than it states. libsndfile mentions that only in its log."""
    match = _TRUNCATED_WAV_LOG.search(sound_file.extra_info)
    if match is None:
        return
    bytes_per_second, stated_bytes, true_bytes = map(int, match.groups())
    # A placeholder size also exceeds the true size, but no audio is missing from such a file.
    if true_bytes + TOLERANCE_SECONDS * bytes_per_second < stated_bytes < _MIN_PLACEHOLDER_BYTES:
        # The 0 stands in for an errno, so that the text becomes the error's `strerror`, which users see.
        raise OSError(0, "it is cut short, and holds less audio than its header says")


def _open_part(content: ByteView, part: Part, will_seek: bool) -> Reader:
    """Returns a reader that sees only one part of `content`, with its header corrected."""
    part_content = content.slice(part.start, part.end).with_header(part.corrected_header)
    if part.counted_samples:  # MP3 or AAC with no stated length, which libsndfile would guess
        return FFmpegReader(part_content.as_file(), part_content.cache_key)
    return _open_file(part_content.as_file(), part_content, will_seek)


def _measure_part(content: ByteView, part: Part) -> PartInfo:
    try:
        with closing(_open_part(content, part, will_seek=False)) as reader:
            return PartInfo(reader.sample_rate, reader.channels, reader.frames)
    except UndecodableError as error:
        raise UndecodableError(
            f"it is several files joined end to end, and the one at byte {part.start:,} is damaged ({error})"
        ) from None


def _contains_segment(audio: Reader | PartInfo, utterance: Utterance) -> bool:
    """Returns whether the utterance has an offset and a duration, and `audio` holds those times and its channel."""
    if utterance.offset is None or utterance.duration is None or (utterance.channel or 0) >= audio.channels:
        return False
    end = round(utterance.offset * audio.sample_rate) + round(utterance.duration * audio.sample_rate)
    return end <= audio.frames


def _open_with_corrected_length(utterance: Utterance, source: Source, part: Part, will_seek: bool) -> Reader:
    """Returns a reader for a file whose audio may not end where a decoder would stop.

    The file is also opened without the correction, for comparison. The reader gets a quirk only if the correction
    changes this utterance's audio.
    """
    corrected = _open_part(source.content, part, will_seek)
    try:
        uncorrected = _open_file(source.file, source.content, will_seek)
    except (UndecodableError, OSError) as error:
        logger.debug("%s can be opened only with its length corrected: %s", utterance.name, error)
        corrected.quirks |= Quirk.UNDERSTATED
        return corrected

    if uncorrected.frames == corrected.frames:  # the decoders find the true length of some formats by themselves
        return uncorrected
    if _contains_segment(uncorrected, utterance) and _contains_segment(corrected, utterance):
        return corrected  # no quirk, since the segment is the same with or without the correction
    # A trailer is tags or padding after the samples, which the decoder would have read as audio.
    has_trailer = uncorrected.frames > corrected.frames and part.end < source.content.size
    corrected.quirks |= Quirk.TRAILER if has_trailer else Quirk.UNDERSTATED
    return corrected
