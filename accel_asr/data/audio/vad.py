"""Voice activity detection: finds the times at which audio holds speech, with silero-vad.

In this file a frame is the 32 ms of audio for which the detector gives one probability of speech.
"""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from accel_asr.data.audio import audio_io
from accel_asr.data.audio.levels import Wave
from accel_asr.data.utterance import Utterance

logger = logging.getLogger(__name__)

SAMPLE_RATE = 16_000

_FRAME_SECONDS = 0.032
_SPEECH_THRESHOLD = 0.5  # silero-vad's default
# Speech that is shorter than this is dropped. silero-vad's own minimum is eight frames, which misses a tenth of the
# words in the Free Spoken Digit Dataset. Three frames miss none.
_MIN_SPEECH_FRAMES = 3
_MAX_BRIDGED_PAUSE_FRAMES = 6  # speech on both sides of a pause this short counts as one range
_TRAILING_SILENCE_SAMPLES = 2048  # the detector lags, so a word at the very end needs some silence after it
# Clips are cut into chunks, so that a batch takes little memory however long they are.
_MAX_CHUNK_SECONDS = 20.0
_CHUNKS_PER_BATCH = 64

TimeRange = tuple[float, float]  # a start and an end, in seconds


class Detection(NamedTuple):
    """What the detector found in one clip. The times count from the start of the clip's file."""

    speech: list[TimeRange]
    unreadable: list[TimeRange]  # audio that could not be decoded, and so may hold speech too


class _Chunk(NamedTuple):
    """A piece of a clip that is short enough to be one row of a batch."""

    clip_index: int
    offset: float  # in seconds from the start of the file
    seconds: float


def find_speech_in_clips(clips: Sequence[tuple[Utterance, float]]) -> list[Detection]:
    """Decodes each clip, given as an utterance and its length in seconds, and returns where it holds speech."""
    chunks = _split_into_chunks(clips)
    chunks.sort(key=lambda chunk: chunk.seconds)  # a batch takes as long as its longest row

    detections = [Detection([], []) for _ in clips]
    for batch_start in range(0, len(chunks), _CHUNKS_PER_BATCH):
        waves = []
        decoded_chunks = []
        for chunk in chunks[batch_start : batch_start + _CHUNKS_PER_BATCH]:
            utterance, _ = clips[chunk.clip_index]
            try:
                wave = audio_io.load(replace(utterance, offset=chunk.offset, duration=chunk.seconds), SAMPLE_RATE)
            except audio_io.AudioError as error:
                logger.debug("Cannot look for speech at %.1f s: %s", chunk.offset, error)
                detections[chunk.clip_index].unreadable.append((chunk.offset, chunk.offset + chunk.seconds))
            else:
                waves.append(wave)
                decoded_chunks.append(chunk)
        if not waves:
            continue
        for chunk, ranges in zip(decoded_chunks, find_speech_in_waves(waves), strict=True):
            for start, end in ranges:
                detections[chunk.clip_index].speech.append((chunk.offset + start, chunk.offset + end))
    return [Detection(sorted(speech), sorted(unreadable)) for speech, unreadable in detections]


def find_speech_in_waves(waves: Sequence[Wave]) -> list[list[TimeRange]]:
    """Returns the time ranges of speech in each mono wave at `SAMPLE_RATE`. The waves run as one batch on the CPU."""
    import torch  # imported late, because reading a manifest needs torch only if it gets here

    batch = audio_io.pad_waves(waves, max(map(len, waves)) + _TRAILING_SILENCE_SAMPLES)

    # This may run in a forked process, where torch hangs with more than one thread. Importing silero-vad sets one
    # thread too, and leaves it so. The model is therefore loaded inside the `try`, which restores the count.
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # TorchScript optimises a model after its first calls, which would make a result depend on the calls before it.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            probabilities = _load_model().audio_forward(torch.from_numpy(batch), SAMPLE_RATE)  # (waves, frames)
            is_speech = (probabilities > _SPEECH_THRESHOLD).numpy()
    finally:
        torch.set_num_threads(previous_threads)
    return [_find_speech_ranges(row, len(wave) / SAMPLE_RATE) for row, wave in zip(is_speech, waves, strict=True)]


@cache
def _load_model() -> Any:
    import silero_vad

    logger.debug("Loading silero-vad.")
    with warnings.catch_warnings(action="ignore"):  # it loads itself through deprecated calls
        return silero_vad.load_silero_vad()


def _split_into_chunks(clips: Sequence[tuple[Utterance, float]]) -> list[_Chunk]:
    """Splits each clip into equal chunks of at most `_MAX_CHUNK_SECONDS`."""
    chunks = []
    for clip_index, (utterance, seconds) in enumerate(clips):
        count = math.ceil(seconds / _MAX_CHUNK_SECONDS)
        for index in range(count):
            offset = (utterance.offset or 0.0) + seconds * index / count
            chunks.append(_Chunk(clip_index, offset, seconds / count))
    return chunks


def _find_speech_ranges(is_speech: np.ndarray, wave_seconds: float) -> list[TimeRange]:
    """Turns one boolean for each frame into time ranges. Very short speech is dropped, and short pauses are bridged."""
    # The value changes at the first frame of each run of speech, and again after its last. So [0, 1, 1, 0, 1] gives
    # the runs [[1, 3], [4, 5]], whose ends are exclusive.
    runs = np.flatnonzero(np.diff(is_speech, prepend=False, append=False)).reshape(-1, 2)
    merged_runs: list[tuple[int, int]] = []
    for start, end in runs.tolist():
        if end - start < _MIN_SPEECH_FRAMES:
            continue
        if merged_runs and start - merged_runs[-1][1] <= _MAX_BRIDGED_PAUSE_FRAMES:
            start, _ = merged_runs.pop()  # this run extends the previous one
        merged_runs.append((start, end))
    # The frames go on into the padding of the batch, so the ranges are cut at the end of the wave.
    ranges = [(start * _FRAME_SECONDS, min(end * _FRAME_SECONDS, wave_seconds)) for start, end in merged_runs]
    return [(start, end) for start, end in ranges if start < end]
