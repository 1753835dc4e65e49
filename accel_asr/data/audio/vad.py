"""Finding the speech in audio, with silero-vad."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from accel_asr.data.audio import audio_io
from accel_asr.data.utterance import Utterance

RATE = 16_000

_FRAME_SECONDS = 0.032
# silero-vad's own minimum is eight frames, which misses a tenth of FSDD's digits. Three frames miss none.
_THRESHOLD, _LEAST_FRAMES = 0.5, 3
_LONGEST_PAUSE_FRAMES = 6  # inside one stretch of speech
_TRAILING_SAMPLES = 2048  # the detector lags, so a word at the very end needs some silence after it
_CHUNK_SECONDS, _BATCH_CHUNKS = 20.0, 64

Stretch = tuple[float, float]  # a start and an end, in seconds


class Detected(NamedTuple):
    speech: list[Stretch]
    unreadable: list[Stretch]  # these may hold speech too


@cache
def _detector() -> Any:
    import silero_vad

    with warnings.catch_warnings(action="ignore"):  # it loads itself through deprecated calls
        return silero_vad.load_silero_vad()


def speech_in_waves(waves: Sequence[audio_io.Wave]) -> list[list[Stretch]]:
    """Takes mono waves at `RATE`, and runs them as one batch on the CPU."""
    import torch  # reading a manifest needs no torch until here

    batch = np.zeros((len(waves), max(map(len, waves)) + _TRAILING_SAMPLES), np.float32)
    for row, wave in enumerate(waves):
        batch[row, : len(wave)] = wave
    threads = torch.get_num_threads()
    # A forked process hangs on more than one thread. Importing silero-vad would also set one thread for good.
    torch.set_num_threads(1)
    try:
        # TorchScript rewrites a model after its first calls, which would make a verdict depend on the calls before.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            is_speech = (_detector().audio_forward(torch.from_numpy(batch), RATE) > _THRESHOLD).numpy()
    finally:
        torch.set_num_threads(threads)
    return [_stretches(frames, len(wave) / RATE) for frames, wave in zip(is_speech, waves, strict=True)]


def _stretches(is_speech: np.ndarray, seconds: float) -> list[Stretch]:
    runs = np.flatnonzero(np.diff(is_speech, prepend=False, append=False)).reshape(-1, 2)
    joined: list[list[int]] = []
    for first, end in runs[runs[:, 1] - runs[:, 0] >= _LEAST_FRAMES].tolist():
        if joined and first - joined[-1][1] <= _LONGEST_PAUSE_FRAMES:
            joined[-1][1] = end
        else:
            joined.append([first, end])
    times = [(first * _FRAME_SECONDS, min(end * _FRAME_SECONDS, seconds)) for first, end in joined]
    return [(start, end) for start, end in times if start < end]


def speech_in_clips(clips: Sequence[tuple[Utterance, float]]) -> list[Detected]:
    """Takes utterances with their seconds. Times count from each file's start."""
    chunks = []
    for number, (utterance, seconds) in enumerate(clips):
        count = math.ceil(seconds / _CHUNK_SECONDS)
        for part in range(count):
            offset = (utterance.offset or 0.0) + seconds * part / count
            chunks.append((number, replace(utterance, offset=offset, duration=seconds / count)))
    chunks.sort(key=lambda chunk: chunk[1].duration or 0.0)  # a batch takes as long as its longest row

    found = [Detected([], []) for _ in clips]
    for first in range(0, len(chunks), _BATCH_CHUNKS):
        waves, places = [], []
        for number, chunk in chunks[first : first + _BATCH_CHUNKS]:
            offset = chunk.offset or 0.0
            try:
                waves.append(audio_io.load(chunk, RATE))
                places.append((number, offset))
            except audio_io.AudioError:
                found[number].unreadable.append((offset, offset + (chunk.duration or 0.0)))
        for (number, offset), stretches in zip(places, speech_in_waves(waves) if waves else [], strict=True):
            found[number].speech.extend((offset + start, offset + end) for start, end in stretches)
    return [Detected(sorted(speech), sorted(unreadable)) for speech, unreadable in found]
