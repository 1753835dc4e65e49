"""Finds the rows whose audio holds speech that their text does not cover. They would teach a model to skip speech.

A row is one utterance of a manifest. A voice activity detector searches two types of row: those with an empty
transcript, and those that list their own cues (pieces of text with a start and an end), between which there should be
only pauses.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from accel_asr.data.audio.vad import find_speech_in_clips
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.manifests import gaps
from accel_asr.data.manifests.cues import CUES, read_cues
from accel_asr.data.utterance import Fault, Utterance

# Maps the position of a row to its utterance and its length in seconds.
ClipsByRow = Mapping[int, tuple[Utterance, float]]


class UncoveredRow(NamedTuple):
    """A row that holds speech without text."""

    row: int
    flag: Flag  # EMPTY_OVER_SPEECH or CUES_SKIP_SPEECH
    seconds: float  # how much speech has no text
    faults: list[Fault]  # one for each gap between cues that holds speech


def needs_speech_search(utterance: Utterance) -> bool:
    """Returns whether the row has an empty transcript or cues, and has not been searched yet."""
    if utterance.is_joined:  # the manifest's reader made it from subtitle cues, and searched their gaps then
        return False
    return not utterance.target or CUES in utterance.extra


def find_uncovered_rows(clips: ClipsByRow) -> Iterator[UncoveredRow]:
    """Yields those of the clips that hold speech without text. Pass only clips that `needs_speech_search` accepts."""
    without_text = {}
    with_text = {}
    for row, (utterance, seconds) in clips.items():
        if utterance.target:
            with_text[row] = (utterance, seconds)
        else:
            without_text[row] = (utterance, seconds)
    yield from _find_speech_in_empty_rows(without_text)
    yield from _find_speech_between_cues(with_text)


def _find_speech_in_empty_rows(clips: ClipsByRow) -> Iterator[UncoveredRow]:
    # Audio that cannot be decoded is ignored here. Its row is reported and skipped when training loads it.
    for row, detected in zip(clips, find_speech_in_clips(list(clips.values())), strict=True):
        if detected.speech:
            seconds = sum(end - start for start, end in detected.speech)
            yield UncoveredRow(row, Flag.EMPTY_OVER_SPEECH, seconds, faults=[])


def _find_speech_between_cues(clips: ClipsByRow) -> Iterator[UncoveredRow]:
    recordings = {}
    for row, (utterance, seconds) in clips.items():
        subtitled = _read_cue_times(utterance, seconds)
        if subtitled is not None:
            recordings[row] = subtitled
    gaps_by_recording = gaps.find_gaps_with_speech(list(recordings.values()))
    for (row, subtitled), recording_gaps in zip(recordings.items(), gaps_by_recording, strict=True):
        faults = [gap.fault(subtitled.recording) for gap in recording_gaps if gap.speech]
        if faults:
            yield UncoveredRow(row, Flag.CUES_SKIP_SPEECH, sum(fault.speech_seconds for fault in faults), faults)


def _read_cue_times(utterance: Utterance, seconds: float) -> gaps.SubtitledRecording | None:
    """Returns the row with the time ranges of its file that need no search, or None if it has no valid cues."""
    try:
        cues = read_cues(utterance)
    except ValueError:  # malformed cues matter only to a model that trains on them, and its own check reports the row
        return None
    if cues is None:
        return None
    # Cues are timed from the row's start, and the search from the file's start.
    offset = utterance.offset or 0.0
    before_the_row = (0.0, offset)  # this audio belongs to other rows, so it is passed as if a cue covered it
    with_text = [(offset + start, offset + end) for start, end, text in cues if text]
    return gaps.SubtitledRecording(utterance, [before_the_row, *with_text], offset + seconds)
