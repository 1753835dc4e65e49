"""What every decoder offers, and the one for the formats that libsndfile reads."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache

import soundfile

from accel_asr.data.audio import levels
from accel_asr.data.audio.containers.common import Undecodable
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.quirks import Quirk

_BLOCK_FRAMES = 1 << 20
_PROBES, _PROBED_FRAMES = 8, 1024


@dataclass
class _Scale:
    is_probed: bool = False
    full: float | None = None  # None until the whole recording was read


@lru_cache(maxsize=2048)
def _kept_scale(version: int) -> _Scale:
    return _Scale()


class Reader(ABC):
    samplerate: int
    channels: int
    frames: int
    quirks = 0  # those that are known so far. Reading may add more.
    subtype = ""  # libsndfile's name for the samples' coding, if it is the decoder
    is_counted = False  # it is bare packets, which nothing gives the length of
    _version = 0  # of the file's `Content`

    def close(self) -> None:  # noqa: B027 - most readers hold nothing open
        pass

    @property
    def is_float(self) -> bool:
        """Whether the file stores floats, which can be on any scale."""
        return self.subtype in ("FLOAT", "DOUBLE")

    @abstractmethod
    def read_stored(self, start: int, frames: int) -> Wave:
        """(frames, channels), on the file's own scale."""

    def may_hide_quirks(self, start: int, frames: int) -> bool:
        """Whether reading all of these frames might find a quirk that a few of them would not show."""
        return self.is_float and frames < self.frames and self._full_scale(is_suspect=False) > 1

    def read(self, start: int, frames: int) -> Wave:
        """(frames, channels), with 1 as the full scale. Raises `NotFinite`."""
        samples = self.read_stored(start, frames)
        if self.subtype.startswith(("PCM", "ULAW", "ALAW")):
            return samples
        is_suspect = False
        if not levels.is_plainly_in_range(samples):
            peak = levels.peak(samples)
            if not math.isfinite(peak):
                raise NotFinite
            is_suspect = peak > levels.LOUDEST_PLAIN_FLOAT
        if frames >= self.frames:
            scale = levels.full_scale([samples]) if is_suspect else 1.0
        else:  # a pause does not show the scale, so the recording decides for all its segments
            scale = self._full_scale(is_suspect) if is_suspect or self.is_float else 1.0
        if scale == 1 or not samples.any():
            return samples
        self.quirks |= Quirk.INTEGER_SCALE
        return samples / scale

    def _full_scale(self, is_suspect: bool) -> float:
        scale = _kept_scale(self._version) if self._version else _Scale()
        if scale.full is None and (is_suspect or (not scale.is_probed and self._has_loud_probe())):
            starts = range(0, self.frames, _BLOCK_FRAMES)
            scale.full = levels.full_scale(self.read_stored(start, _BLOCK_FRAMES) for start in starts)
        scale.is_probed = True
        return scale.full or 1.0

    def _has_loud_probe(self) -> bool:
        starts = (self.frames * (2 * number + 1) // (2 * _PROBES) for number in range(_PROBES))
        return any(levels.peak(self.read_stored(start, _PROBED_FRAMES)) > 2 for start in starts)


class NotFinite(Undecodable):
    """Some samples are NaN or infinite."""


class SoundFileReader(Reader):
    def __init__(self, file: soundfile.SoundFile, version: int) -> None:
        self._version = version
        self._file = file
        self._position = 0
        self._subtype = ""
        self.samplerate = file.samplerate
        self.channels = file.channels
        self.frames = file.frames

    @property
    def subtype(self) -> str:  # type: ignore[override]
        self._subtype = self._subtype or self._file.subtype  # soundfile is slow to look it up
        return self._subtype

    def close(self) -> None:
        self._file.close()

    def read_stored(self, start: int, frames: int) -> Wave:
        if start != self._position:  # some codecs cannot seek
            self._file.seek(start)
        samples = self._file.read(frames, dtype="float32", always_2d=True)
        self._position = start + len(samples)
        return samples
