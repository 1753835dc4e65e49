"""Several files that were joined end to end, or the stretches of one whose format changes, read as one recording."""

import bisect
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import soxr

from accel_asr.data.audio.containers.common import TOLERANCE_SECONDS, Undecodable
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.audio.reader import Reader

_MARGIN_SECONDS = 0.05  # a resampler needs the audio on both sides of a place


class Shape(NamedTuple):
    samplerate: int
    channels: int
    frames: int


class Timeline:
    """Where each part starts, at the highest rate and with the most channels of any."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = shapes
        self.samplerate = max(shape.samplerate for shape in shapes)
        self.channels = max(shape.channels for shape in shapes)
        self.has_one_format = len({(shape.samplerate, shape.channels) for shape in shapes}) == 1
        self.starts = [0]
        for shape in shapes:
            self.starts.append(self.starts[-1] + round(shape.frames * self.samplerate / shape.samplerate))


class JoinedReader(Reader):
    def __init__(self, timeline: Timeline, open_part: Callable[[int], Reader]) -> None:
        self._timeline = timeline
        self._open_part = open_part
        self.samplerate = timeline.samplerate
        self.channels = timeline.channels
        self.frames = timeline.starts[-1]
        self.quirks = Quirk.JOINED if timeline.has_one_format else Quirk.FORMAT_CHANGES

    def may_hide_quirks(self, start: int, frames: int) -> bool:
        return True

    def read_stored(self, start: int, frames: int) -> Wave:
        starts = self._timeline.starts
        end = min(start + frames, self.frames)
        samples = np.zeros((end - start, self.channels), np.float32)
        for number in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, end)):
            first = max(start, starts[number])
            count = min(end, starts[number + 1]) - first
            with closing(self._open_part(number)) as part:
                found = self._resampled(part, first - starts[number], count)
                self.quirks |= part.quirks
            if len(found) < count - TOLERANCE_SECONDS * self.samplerate:
                raise Undecodable(f"it is several files joined end to end, and number {number + 1} is cut short")
            target = samples[first - start :][: len(found)]
            target[:, : part.channels] = found
            if part.channels < self.channels:  # filled so that the mix of all channels stays the same
                target[:, part.channels :] = found.mean(axis=1, keepdims=True)
        return samples

    def _resampled(self, part: Reader, start: int, frames: int) -> Wave:
        if part.samplerate == self.samplerate:
            return part.read(start, frames)[:frames]
        # Reading starts where a sample of each rate falls on the same moment, so a segment equals the whole's samples.
        common = math.gcd(part.samplerate, self.samplerate)
        margin = round(_MARGIN_SECONDS * self.samplerate)
        steps = max(start - margin, 0) // (self.samplerate // common)
        skipped = start - steps * (self.samplerate // common)
        first = steps * (part.samplerate // common)
        count = math.ceil((skipped + frames + margin) * part.samplerate / self.samplerate)
        samples = np.ascontiguousarray(part.read(first, min(count, part.frames - first)))
        return soxr.resample(samples, part.samplerate, self.samplerate)[skipped : skipped + frames]
