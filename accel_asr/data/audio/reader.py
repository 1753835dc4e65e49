"""Defines `Reader`, the interface of every audio decoder, and implements it with libsndfile.

Positions and lengths are in frames, where a frame is one sample of each channel. `Reader` itself handles files on an
integer scale, whose float samples range up to 32768 or more instead of up to 1. A quirk is a flag that tells the user
what was unusual about a file, such as that scale (see `quirks.py`).
"""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import soundfile

from accel_asr.data.audio import levels
from accel_asr.data.audio.containers.common import UndecodableError
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.quirks import Quirk

logger = logging.getLogger(__name__)

# These are prefixes of libsndfile's names for the sample encodings, such as "PCM_16".
INTEGER_SUBTYPES = ("PCM", "ULAW", "ALAW")
FLOAT_SUBTYPES = ("FLOAT", "DOUBLE")

# A probe is a short excerpt. If one of a float file's probes peaks above this, the whole file is read to find its
# scale. The file is scaled down only if it then peaks above `levels.MAX_UNIT_SCALE_PEAK`. This threshold is lower than
# that one because the probes may miss the loud passages.
_MAX_UNSUSPICIOUS_PROBE_PEAK = 2
_SCALE_PROBES = 8
_SCALE_PROBE_FRAMES = 1024
_SCALE_BLOCK_FRAMES = 1 << 20


class NonFiniteSamplesError(UndecodableError):
    """Some samples are NaN or infinite."""


class Segment(NamedTuple):
    """The frames of a recording that belong to one utterance."""

    start: int
    frames: int


@dataclass
class _ScaleCache:
    """What is known so far about the scale of one recording."""

    is_probed: bool = False  # set by the first reader, so that the probes are not repeated for each segment
    full_scale: float | None = None  # None until the whole recording has been read


@lru_cache(maxsize=2048)
def _get_scale_cache(cache_key: int) -> _ScaleCache:
    """Returns the object that all readers of the same bytes share, so that only the first of them finds the scale."""
    return _ScaleCache()


class Reader(ABC):
    """An open recording, from which any range of frames can be decoded. A subclass implements `read_unscaled`."""

    sample_rate: int
    channels: int
    frames: int
    quirks = 0  # the `Quirk` flags that are known so far; reading may add more
    subtype = ""  # libsndfile's name for the sample encoding; empty for other decoders
    must_count_packets = False  # True for MP3 or AAC that states no length, so that `frames` takes a pass through it
    _cache_key = 0  # the `cache_key` of the recording's `ByteView`; 0 turns caching off

    @abstractmethod
    def read_unscaled(self, start: int, frames: int) -> Wave:
        """Returns samples as (frames, channels), on whatever scale the file stores them."""

    def close(self) -> None:  # noqa: B027 - most readers hold nothing open
        pass

    @property
    def is_float(self) -> bool:
        """Whether the file stores floats, which can be on any scale."""
        return self.subtype in FLOAT_SUBTYPES

    def may_hide_quirks(self, start: int, frames: int) -> bool:
        """Returns whether decoding all of these frames might reveal a quirk that a few probes would miss.

        In this base class, that is true only of a segment of a recording on an integer scale: probes of a quiet segment
        do not show the scale. The first call for a float recording reads from the file, and may read all of it.
        """
        return self.is_float and frames < self.frames and self._find_recording_scale(saw_loud_samples=False) > 1

    def read(self, start: int, frames: int) -> Wave:
        """Returns samples as (frames, channels), with 1 as the full scale. Raises `NonFiniteSamplesError`.

        Samples on an integer scale are divided down, which is noted in `self.quirks`.
        """
        samples = self.read_unscaled(start, frames)
        if self.subtype.startswith(INTEGER_SUBTYPES):  # libsndfile has scaled these to [-1, 1]
            return samples

        is_too_loud = False
        if not levels.is_clearly_in_range(samples):
            peak = levels.measure_peak(samples)
            if not math.isfinite(peak):
                raise NonFiniteSamplesError
            is_too_loud = peak > levels.MAX_UNIT_SCALE_PEAK

        full_scale = 1.0
        if frames >= self.frames:  # these samples are the whole recording
            if is_too_loud:
                full_scale = levels.find_full_scale([samples])
        elif is_too_loud or self.is_float:
            # A segment that is a pause does not show the scale, so the whole recording decides for all its segments.
            full_scale = self._find_recording_scale(is_too_loud)
        if full_scale == 1 or not samples.any():  # dividing zeros changes nothing, so they get no quirk
            return samples
        self.quirks |= Quirk.INTEGER_SCALE
        return samples / full_scale

    def _find_recording_scale(self, saw_loud_samples: bool) -> float:
        """Returns what to divide the recording's samples by.

        Finding that takes a pass over the whole recording. It is made only once, and only if the caller or a probe
        has seen samples that are too loud.
        """
        cache = _get_scale_cache(self._cache_key) if self._cache_key else _ScaleCache()
        if cache.full_scale is None and (saw_loud_samples or (not cache.is_probed and self._has_loud_probe())):
            starts = range(0, self.frames, _SCALE_BLOCK_FRAMES)
            blocks = (self.read_unscaled(start, _SCALE_BLOCK_FRAMES) for start in starts)
            cache.full_scale = levels.find_full_scale(blocks)
            logger.debug("Read a whole recording of loud floats. Its full scale is %g.", cache.full_scale)
        cache.is_probed = True
        return cache.full_scale or 1.0

    def _has_loud_probe(self) -> bool:
        """Cuts the recording into equal spans, and returns whether a probe at the middle of any of them is loud."""
        for index in range(_SCALE_PROBES):
            start = self.frames * (2 * index + 1) // (2 * _SCALE_PROBES)
            if levels.measure_peak(self.read_unscaled(start, _SCALE_PROBE_FRAMES)) > _MAX_UNSUSPICIOUS_PROBE_PEAK:
                return True
        return False


class SoundFileReader(Reader):
    """Decodes with libsndfile. Closing the reader closes `file`."""

    def __init__(self, file: soundfile.SoundFile, cache_key: int) -> None:
        self._cache_key = cache_key
        self._file = file
        self._position = 0
        self._subtype = ""
        self.sample_rate = file.samplerate
        self.channels = file.channels
        self.frames = file.frames

    @property
    def subtype(self) -> str:  # type: ignore[override]
        if not self._subtype:  # soundfile is slow to look it up, and measuring a length does not need it
            self._subtype = self._file.subtype
        return self._subtype

    def close(self) -> None:
        self._file.close()

    def read_unscaled(self, start: int, frames: int) -> Wave:
        if start != self._position:  # some codecs cannot seek at all, not even to where they are
            self._file.seek(start)
        samples = self._file.read(frames, dtype="float32", always_2d=True)
        self._position = start + len(samples)
        return samples
