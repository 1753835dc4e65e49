"""Finds speech in the gaps between a recording's cues, with a voice activity detector.

A cue is one timed line of a transcript, such as a subtitle. Subtitles often skip some speech, and a model that is
trained on such a gap learns to take speech for silence. All times here are seconds from the start of the audio file.
The thresholds below are rules of thumb.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from accel_asr.data.audio.vad import TimeRange, find_speech_in_clips
from accel_asr.data.utterance import UNCOVERED, Fault, Utterance

_MIN_GAP_SECONDS = 0.2  # A shorter gap is not searched.
# The detector also gets this much of the cues on either side, to tell their speech from the gap's.
_CONTEXT_SECONDS = 0.3
# Cue times are inexact, and the detector lags. Speech that runs at most this far past a cue belongs to that cue.
_MAX_SPILL_SECONDS = 0.4
_TOUCH_SECONDS = 0.05  # Speech that comes this close to a cue counts as running on from it.
# An utterance beside a gap with speech may still include the silent edge of that gap, which is called the margin.
_MAX_MARGIN_SECONDS = 0.4
_MIN_DISTANCE_SECONDS = 0.2  # between the margin and the speech


class SubtitledRecording(NamedTuple):
    """A recording to search, with the times that its cues cover."""

    recording: Utterance
    cue_times: Sequence[TimeRange]  # The start and the end of each cue, sorted by the start.
    seconds: float  # Where the audio to search ends.


@dataclass(frozen=True)
class Gap:
    """A gap between cues that holds speech, or that may hold some because a part of it cannot be decoded."""

    start: float
    end: float
    speech: Sequence[TimeRange]  # The start and the end of each range of speech.
    unreadable: Sequence[TimeRange]  # The same for audio that cannot be decoded.

    @property
    def possible_speech(self) -> TimeRange:
        """The range from the first moment that may hold speech to the last."""
        ranges = [*self.speech, *self.unreadable]
        return min(start for start, _ in ranges), max(end for _, end in ranges)

    @property
    def blocked_range(self) -> TimeRange:
        """The part of the gap that no utterance may include: all but a margin of silence at either end."""
        speech_start, speech_end = self.possible_speech
        return self.start + _choose_margin(speech_start - self.start), self.end - _choose_margin(self.end - speech_end)

    def overlaps(self, start: float, end: float) -> bool:
        return self.start < end and start < self.end

    def fault(self, cue: Utterance) -> Fault:
        """Returns the fault that reports this gap. It points at the file and line of a neighbouring `cue`."""
        problems = []
        if self.speech:
            problems.append(f"speech {_format_extent(self.speech)} that no cue's text covers")
        if self.unreadable:
            problems.append(f"a gap between cues with audio that cannot be decoded {_format_extent(self.unreadable)}")
        fault = cue.fault(f"has {', and '.join(problems)}, so it is not trained on.", UNCOVERED)
        return replace(fault, speech_seconds=sum(end - start for start, end in self.speech))


def _choose_margin(pause_seconds: float) -> float:
    """Returns how much of the pause between a cue and uncovered speech the cue's utterance may include.

    For example, a pause of 0.1 s gives 0, one of 0.5 s gives 0.3, and any from 0.6 s up gives 0.4.
    """
    return min(max(pause_seconds - _MIN_DISTANCE_SECONDS, 0), _MAX_MARGIN_SECONDS)


def _format_extent(ranges: Sequence[TimeRange]) -> str:
    first_start, _ = ranges[0]
    _, last_end = ranges[-1]
    return f"from {first_start:.2f} to {last_end:.2f} s"


def find_gaps_with_speech(recordings: Sequence[SubtitledRecording]) -> list[list[Gap]]:
    """Returns, for each recording, the gaps that must not be trained as silence. All are searched in one batch."""
    all_gaps = [(index, times) for index, recording in enumerate(recordings) for times in _find_gap_times(recording)]
    clips = [_make_clip(recordings[index], start, end) for index, (start, end) in all_gaps]
    gaps_by_recording: list[list[Gap]] = [[] for _ in recordings]
    for (index, (start, end)), detected in zip(all_gaps, find_speech_in_clips(clips), strict=True):
        speech = [
            speech_range
            for speech_range in _crop_ranges(detected.speech, start, end)
            if not _belongs_to_cues(speech_range, start, end, recordings[index].seconds)
        ]
        unreadable = _crop_ranges(detected.unreadable, start, end)
        if speech or unreadable:
            gaps_by_recording[index].append(Gap(start, end, speech, unreadable))
    return gaps_by_recording


def _find_gap_times(subtitled: SubtitledRecording) -> Iterator[TimeRange]:
    """Yields the start and the end of each gap, including those before the first cue and after the last."""
    gap_start = 0.0
    closing_cue = (subtitled.seconds, subtitled.seconds)  # An empty cue at the end closes the last gap.
    for cue_start, cue_end in [*subtitled.cue_times, closing_cue]:
        gap_end = min(cue_start, subtitled.seconds)
        if gap_end - gap_start >= _MIN_GAP_SECONDS:
            yield gap_start, gap_end
        gap_start = max(gap_start, cue_end)


def _make_clip(subtitled: SubtitledRecording, gap_start: float, gap_end: float) -> tuple[Utterance, float]:
    """Returns the audio that the detector gets for a gap, and its length in seconds."""
    start = max(gap_start - _CONTEXT_SECONDS, 0)
    end = min(gap_end + _CONTEXT_SECONDS, subtitled.seconds)
    return replace(subtitled.recording, offset=start), end - start


def _crop_ranges(ranges: Sequence[TimeRange], gap_start: float, gap_end: float) -> list[TimeRange]:
    """Returns the parts of the time ranges that lie inside the gap."""
    return [(max(start, gap_start), min(end, gap_end)) for start, end in ranges if start < gap_end and gap_start < end]


def _belongs_to_cues(speech: TimeRange, gap_start: float, gap_end: float, recording_seconds: float) -> bool:
    """Returns whether speech in a gap is short enough to have spilled over from the cues that it touches."""
    speech_start, speech_end = speech
    allowed_seconds = 0.0
    # No cue lies before a gap at the recording's start, or after one at its end.
    if gap_start > 0 and speech_start <= gap_start + _TOUCH_SECONDS:
        allowed_seconds += _MAX_SPILL_SECONDS
    if gap_end < recording_seconds and speech_end >= gap_end - _TOUCH_SECONDS:
        allowed_seconds += _MAX_SPILL_SECONDS
    return speech_end - speech_start <= allowed_seconds
