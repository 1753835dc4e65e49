"""The gaps between a recording's cues, and the speech in them that no text covers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from accel_asr.data.audio.vad import Stretch, speech_in_clips
from accel_asr.data.utterance import UNCOVERED, Fault, Utterance

# People time cues by eye, and the detector lags. Speech that runs this little past a cue is the cue's own.
_SPILL_SECONDS = 0.4
_SHORTEST_GAP_SECONDS = 0.2
_GUARD_SECONDS, _MOST_MARGIN_SECONDS = 0.2, 0.4
_CONTEXT_SECONDS = 0.3  # of the cues on either side, to tell their speech from the gap's
_TOUCH_SECONDS = 0.05


@dataclass(frozen=True)
class Gap:
    """A gap that holds speech, or that may hold some because a part of it cannot be decoded."""

    start: float
    end: float
    speech: Sequence[Stretch]
    unreadable: Sequence[Stretch]

    @property
    def suspect(self) -> Stretch:
        """From the first moment that may hold speech to the last."""
        starts, ends = zip(*self.speech, *self.unreadable, strict=True)
        return min(starts), max(ends)

    @property
    def without_margins(self) -> Stretch:
        """The windows on either side may keep a little of the pause, where it is clear of the speech."""
        first, last = self.suspect
        pauses = first - self.start, self.end - last
        lead, tail = (min(max(pause - _GUARD_SECONDS, 0), _MOST_MARGIN_SECONDS) for pause in pauses)
        return self.start + lead, self.end - tail

    def fault(self, cue: Utterance) -> Fault:
        """It points at the line of a neighbouring cue."""
        found = [f"speech {_times(self.speech)} that no cue's text covers"] if self.speech else []
        if self.unreadable:
            found.append(f"a gap between cues with audio that cannot be decoded {_times(self.unreadable)}")
        fault = cue.fault(f"has {', and '.join(found)}, so it is not trained on.", UNCOVERED)
        return replace(fault, speech_seconds=sum(end - start for start, end in self.speech))


def _times(stretches: Sequence[Stretch]) -> str:
    return f"from {stretches[0][0]:.2f} to {stretches[-1][1]:.2f} s"


class Subtitled(NamedTuple):
    recording: Utterance
    cues: Sequence[Stretch]  # sorted by their start, and timed from the file's start
    length: float


def with_speech(recordings: Sequence[Subtitled]) -> list[list[Gap]]:
    """For each recording, the gaps that must not be trained as silence. All are searched in one batch."""
    places = [(number, gap) for number, subtitled in enumerate(recordings) for gap in _between_cues(subtitled)]
    clips = [_with_context(recordings[number], *gap) for number, gap in places]
    found: list[list[Gap]] = [[] for _ in recordings]
    for (number, (start, end)), detected in zip(places, speech_in_clips(clips), strict=True):
        length = recordings[number].length
        speech = [one for one in _within(detected.speech, start, end) if _is_uncovered(one, start, end, length)]
        unreadable = _within(detected.unreadable, start, end)
        if speech or unreadable:
            found[number].append(Gap(start, end, speech, unreadable))
    return found


def _between_cues(subtitled: Subtitled) -> Iterator[Stretch]:
    covered, length = 0.0, subtitled.length
    for start, end in [*subtitled.cues, (length, length)]:
        if min(start, length) - covered >= _SHORTEST_GAP_SECONDS:
            yield covered, min(start, length)
        covered = max(covered, end)


def _with_context(subtitled: Subtitled, start: float, end: float) -> tuple[Utterance, float]:
    start, end = max(start - _CONTEXT_SECONDS, 0), min(end + _CONTEXT_SECONDS, subtitled.length)
    return replace(subtitled.recording, offset=start), end - start


def _within(stretches: Sequence[Stretch], start: float, end: float) -> list[Stretch]:
    return [(max(first, start), min(last, end)) for first, last in stretches if first < end and start < last]


def _is_uncovered(stretch: Stretch, start: float, end: float, length: float) -> bool:
    first, last = stretch
    follows_a_cue = start > 0 and first <= start + _TOUCH_SECONDS
    precedes_a_cue = end < length and last >= end - _TOUCH_SECONDS
    return last - first > _SPILL_SECONDS * (follows_a_cue + precedes_a_cue)
