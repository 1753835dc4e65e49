"""Finds the speech in recordings, and cuts it into clips that a model can transcribe."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from accel_asr.data.audio import audio_io, vad
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.recordings import Recording
from accel_asr.data.sampling.long_audio import Pieces
from accel_asr.data.utterance import Utterance
from accel_asr.inference import cutting

# The detector starts late on soft sounds, so a clip takes more of the pause than an aligned utterance does.
_MARGIN_SECONDS = 0.4
# Audio without speech is music or noise if it is louder than this, in dB below full scale. Otherwise it is silence.
_SILENCE_DB = -45.0
_LEVEL_SECONDS = 0.1  # the level is measured over this long
_MAX_LOADED_SECONDS = 60.0
_MIN_MEASURED_SECONDS = 0.5  # a shorter stretch between two clips is a pause, and counts as silence


class ClipLimits(NamedTuple):
    preferred_seconds: float  # a longer clip is cut, if it has a pause
    max_seconds: float


class Clips(NamedTuple):
    """What one recording holds."""

    times: list[vad.TimeRange]  # of each clip, from the start of the audio file
    sound_seconds: float  # of music or noise outside the clips
    failure: str = ""  # why the recording could not be decoded, if so


def find_clips(recordings: Sequence[Recording], limits: ClipLimits) -> list[Clips]:
    found = []
    for (utterance, seconds), detection in zip(recordings, vad.find_speech_in_clips(recordings), strict=True):
        start = utterance.offset or 0.0
        try:
            for times in detection.unreadable:
                audio_io.decode(cut_out(utterance, times))  # raises, with the cause
            clips = cut_speech(detection.speech, (start, start + seconds), limits.preferred_seconds)
            clips = _cut_unbroken_speech(utterance, clips, limits.max_seconds)
            edges = [start, *itertools.chain.from_iterable(clips), start + seconds]
            gaps = zip(edges[::2], edges[1::2], strict=True)
            found.append(Clips(clips, sum(_measure_sound(utterance, gap) for gap in gaps)))
        except audio_io.AudioError as error:
            found.append(Clips([], 0.0, str(error)))
    return found


def cut_out(recording: Utterance, times: vad.TimeRange) -> Utterance:
    """Returns a stretch of a recording, without any text."""
    start, end = times
    return replace(recording, target="", offset=start, duration=end - start)


def cut_speech(speech: Sequence[vad.TimeRange], recording: vad.TimeRange, max_seconds: float) -> list[vad.TimeRange]:
    """Joins the speech into clips of up to `max_seconds`, with some pause at each end. Unbroken speech stays whole."""
    speech = cutting.bridge_short_pauses(speech)
    pauses = [(before[1], after[0]) for before, after in itertools.pairwise(speech)]
    borders = [recording[0], *(sum(pause) / 2 for pause in pauses), recording[1]]
    spans = [
        (max(start - _MARGIN_SECONDS, borders[index]), min(end + _MARGIN_SECONDS, borders[index + 1]))
        for index, (start, end) in enumerate(speech)
    ]
    pause_seconds = [end - start for start, end in pauses]
    run_starts = [index + 1 for index, seconds in enumerate(pause_seconds) if seconds > cutting.MAX_PAUSE_SECONDS]
    clips = []
    for first, stop in itertools.pairwise([0, *run_starts, len(spans)]):
        run = spans[first:stop]
        for part in cutting.split_at_best_cuts(run, pause_seconds[first : stop - 1], max_seconds):
            clips.append((run[part[0]][0], run[part[-1]][1]))
    return clips


def _cut_unbroken_speech(recording: Utterance, clips: list[vad.TimeRange], max_seconds: float) -> list[vad.TimeRange]:
    """Cuts each clip that is over `max_seconds` where it is quietest."""
    corpus = Corpus([cut_out(recording, clip) for clip in clips], np.array([end - start for start, end in clips]))
    pieces = Pieces.cut(corpus, max_seconds, max_seconds)
    if pieces.failures:
        raise audio_io.AudioError(pieces.failures[0])
    return [(piece.offset or 0.0, (piece.offset or 0.0) + seconds) for piece, seconds in pieces.corpus]


def _measure_sound(recording: Utterance, times: vad.TimeRange) -> float:
    """Returns how many seconds of a stretch without speech are too loud to be silence."""
    start, end = times
    if end - start < _MIN_MEASURED_SECONDS:
        return 0.0
    frame_samples = round(_LEVEL_SECONDS * vad.SAMPLE_RATE)
    loud_frames = 0
    for piece in audio_io.split_into_pieces(cut_out(recording, times), end - start, _MAX_LOADED_SECONDS):
        wave = audio_io.load(piece, vad.SAMPLE_RATE)
        frames = wave[: len(wave) // frame_samples * frame_samples].reshape(-1, frame_samples)
        loud_frames += int(np.count_nonzero(frames.std(axis=1) > math.pow(10, _SILENCE_DB / 20)))
    return loud_frames * _LEVEL_SECONDS
