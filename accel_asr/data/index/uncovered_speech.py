"""The rows of a manifest that would teach speech as silence: by an empty transcript, or by their own cues."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from accel_asr.data.audio.vad import speech_in_clips
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.manifests import gaps
from accel_asr.data.manifests.cues import CUES, cues_of
from accel_asr.data.utterance import Fault, Utterance

Clips = Mapping[int, tuple[Utterance, float]]  # by their row, and with their seconds


class UncoveredRow(NamedTuple):
    row: int
    flag: Flag
    seconds: float  # of the speech
    faults: list[Fault]  # one for each gap


def needs_search(utterance: Utterance) -> bool:
    """The gaps of a joined window were searched while it was made."""
    return (not utterance.target or CUES in utterance.extra) and not utterance.is_joined


def uncovered_rows(clips: Clips) -> Iterator[UncoveredRow]:
    yield from _empty_over_speech({row: clip for row, clip in clips.items() if not clip[0].target})
    yield from _cues_that_skip_speech({row: clip for row, clip in clips.items() if clip[0].target})


def _empty_over_speech(clips: Clips) -> Iterator[UncoveredRow]:
    for row, (speech, _) in zip(clips, speech_in_clips(list(clips.values())), strict=True):
        if speech:  # a row that cannot be read is named and left out when it is loaded
            yield UncoveredRow(row, Flag.EMPTY_OVER_SPEECH, sum(end - start for start, end in speech), [])


def _cues_that_skip_speech(clips: Clips) -> Iterator[UncoveredRow]:
    timed = {row: subtitled for row, clip in clips.items() if (subtitled := _subtitled(*clip))}
    for (row, subtitled), found in zip(timed.items(), gaps.with_speech(list(timed.values())), strict=True):
        if faults := [gap.fault(subtitled.recording) for gap in found if gap.speech]:
            yield UncoveredRow(row, Flag.CUES_SKIP_SPEECH, sum(fault.speech_seconds for fault in faults), faults)


def _subtitled(utterance: Utterance, seconds: float) -> gaps.Subtitled | None:
    try:
        cues = cues_of(utterance)
    except ValueError:  # the family that reads cues names this row
        return None
    if cues is None:
        return None
    offset = utterance.offset or 0.0
    before_the_row = (0.0, offset)
    spoken = [(offset + start, offset + end) for start, end, text in cues if text]
    return gaps.Subtitled(utterance, [before_the_row, *spoken], offset + seconds)
