"""Reads a file that consists of several parts as one recording.

The parts are files that were joined end to end, or the runs of an MP3 or AAC stream whose format changes. Each part
has its own decoder, and may have its own sample rate and channels. A frame is one sample of each channel.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import soxr

from accel_asr.data.audio.containers.common import TOLERANCE_SECONDS, UndecodableError
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.audio.reader import Reader

_RESAMPLING_MARGIN_SECONDS = 0.05  # a resampler needs some audio on both sides of the samples that it computes


class PartInfo(NamedTuple):
    """The format and the length of one part."""

    sample_rate: int
    channels: int
    frames: int


class Timeline:
    """Places the parts one after another, at the highest sample rate and with the highest channel count among them.

    `starts` holds the first frame of each part, and then the total number of frames.
    """

    def __init__(self, parts: Sequence[PartInfo]) -> None:
        self.parts = parts
        self.sample_rate = max(part.sample_rate for part in parts)
        self.channels = max(part.channels for part in parts)
        self.has_one_format = len({(part.sample_rate, part.channels) for part in parts}) == 1
        self.starts = [0]
        for part in parts:
            resampled_frames = round(part.frames * self.sample_rate / part.sample_rate)
            self.starts.append(self.starts[-1] + resampled_frames)


class JoinedReader(Reader):
    """Reads across the parts of a timeline. `open_part` opens a reader for the part with the given index."""

    def __init__(self, timeline: Timeline, open_part: Callable[[int], Reader]) -> None:
        self._timeline = timeline
        self._open_part = open_part
        self.sample_rate = timeline.sample_rate
        self.channels = timeline.channels
        self.frames = timeline.starts[-1]
        self.quirks = Quirk.JOINED if timeline.has_one_format else Quirk.FORMAT_CHANGES

    def may_hide_quirks(self, start: int, frames: int) -> bool:
        return True  # any part may have quirks of its own

    def read_unscaled(self, start: int, frames: int) -> Wave:
        """Returns samples as (frames, channels). Despite the name they are scaled, each part by its own reader."""
        part_starts = self._timeline.starts
        end = min(start + frames, self.frames)
        samples = np.zeros((end - start, self.channels), np.float32)
        first_part = bisect.bisect_right(part_starts, start) - 1
        end_part = bisect.bisect_left(part_starts, end)  # exclusive
        for index in range(first_part, end_part):
            overlap_start = max(start, part_starts[index])
            overlap_frames = min(end, part_starts[index + 1]) - overlap_start
            with closing(self._open_part(index)) as part:
                part_samples = self._read_resampled(part, overlap_start - part_starts[index], overlap_frames)
                self.quirks |= part.quirks
            if len(part_samples) < overlap_frames - TOLERANCE_SECONDS * self.sample_rate:
                raise UndecodableError(f"it is several files joined end to end, and number {index + 1} is cut short")

            offset = overlap_start - start
            destination = samples[offset : offset + len(part_samples)]
            destination[:, : part.channels] = part_samples
            if part.channels < self.channels:
                # Missing channels get the mean of the part's own, so that the mix to mono stays the same.
                destination[:, part.channels :] = part_samples.mean(axis=1, keepdims=True)
        return samples

    def _read_resampled(self, part: Reader, start: int, frames: int) -> Wave:
        """Returns samples of one part at the timeline's rate. `start` and `frames` count at that rate too."""
        if part.sample_rate == self.sample_rate:
            return part.read(start, frames)[:frames]  # FFmpeg may return more at the end of a part

        # Once in every period, a sample of each rate falls on the same instant. Reading starts at such an instant, so
        # that a segment gets the same samples as it has in the whole recording. From 16,000 to 44,100 Hz, for example,
        # there are 100 periods a second, each of 160 input frames and 441 output frames.
        periods_per_second = math.gcd(part.sample_rate, self.sample_rate)
        output_period = self.sample_rate // periods_per_second
        input_period = part.sample_rate // periods_per_second
        margin = round(_RESAMPLING_MARGIN_SECONDS * self.sample_rate)
        skipped_periods = max(start - margin, 0) // output_period
        lead_in = start - skipped_periods * output_period  # output frames before `start`, which are dropped

        input_start = skipped_periods * input_period
        input_frames = math.ceil((lead_in + frames + margin) * part.sample_rate / self.sample_rate)
        samples = part.read(input_start, min(input_frames, part.frames - input_start))
        resampled = soxr.resample(np.ascontiguousarray(samples), part.sample_rate, self.sample_rate)
        return resampled[lead_in : lead_in + frames]
