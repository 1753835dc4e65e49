"""Making audio without speech: silence, made-up noise, and the pauses of real clips."""

from collections.abc import Sequence

import numpy as np
import soxr
from numpy.random import Generator
from numpy.typing import NDArray

from accel_asr.data.audio import vad
from accel_asr.data.audio.audio_io import Wave

_SILENCE_SHARE, _PAUSE_SHARE, _CROWD_SHARE = 0.1, 0.2, 0.35  # the rest is other noise
_QUIETEST_DB, _LOUDEST_DB = -60.0, -12.0
_SHORTEST_PAUSE_SECONDS = 0.2
_GUARD_SECONDS = 0.2  # between a pause and the speech that was found beside it
_PAUSE_LOUDNESS = 0.1  # the most for any 20 ms of a pause, as a share of the clip's loudest 20 ms

Signal = NDArray[np.float64]


def synthesize(clips: Sequence[Wave], samples: int, rate: int, random: Generator) -> Wave:
    """A wave of that many samples. The clips are speech, which lends its pauses, its spectrum or its voices."""
    clip = clips[int(random.integers(len(clips)))]
    kind = random.random()
    if kind < _SILENCE_SHARE or samples < rate // 50:
        return np.zeros(samples, np.float32)
    if kind < _SILENCE_SHARE + _PAUSE_SHARE and len(pause := pauses_of(clip, rate)):
        return np.pad(pause, (0, max(samples - len(pause), 0)), "symmetric")[:samples]
    noise = _background(clip, samples, rate, random)
    if kind >= 1 - _CROWD_SHARE:
        noise = _crowd(clips, samples, rate, random) + noise * 10 ** random.uniform(-1.5, -0.3)
    for sound in (_clicks, _tones):
        if random.random() < 0.35:
            noise += _with_unit_power(sound(samples, rate, random)) * 10 ** random.uniform(-1, 0.5)
    level = 10 ** (random.uniform(_QUIETEST_DB, _LOUDEST_DB) / 20)
    return (_with_unit_power(noise) * level).clip(-1, 1).astype(np.float32)


def pauses_of(clip: Wave, rate: int) -> Wave:
    """The pauses, joined. Each must also be much quieter than the speech, in case the detector has missed a word."""
    (found,) = vad.speech_in_waves([soxr.resample(clip, rate, vad.RATE)])
    pauses = [clip[:0]]
    if not found:  # the detector cannot hear this clip's speech, so it cannot tell its pauses either
        return pauses[0]
    starts = [0.0, *(end + _GUARD_SECONDS for _, end in found)]
    ends = [*(start - _GUARD_SECONDS for start, _ in found), len(clip) / rate]
    limit = _PAUSE_LOUDNESS * _peak_loudness(clip, rate)
    for start, end in zip(starts, ends, strict=True):
        pause = clip[round(start * rate) : round(end * rate)]
        if end - start >= _SHORTEST_PAUSE_SECONDS and _peak_loudness(pause, rate) <= limit:
            pauses.append(pause)
    return np.concatenate(pauses)


def _peak_loudness(wave: Wave, rate: int) -> float:
    frame = rate // 50
    return float(wave[: len(wave) // frame * frame].reshape(-1, frame).std(axis=1).max(initial=0.0))


def _with_unit_power(signal: Signal) -> Signal:
    return signal / max(float(np.sqrt(np.mean(signal**2))), 1e-12)


def _wander(size: int, turns: int, random: Generator) -> Signal:
    """A random curve of about unit height that changes direction that many times."""
    return np.interp(np.linspace(0, turns, size), np.arange(turns + 1), random.normal(size=turns + 1))


def _background(clip: Wave, samples: int, rate: int, random: Generator) -> Signal:
    """A few layers of coloured noise that swell and fade, like wind, traffic or a crowd."""
    size = 1 << (samples - 1).bit_length()  # other lengths make the FFT slow
    total = np.zeros(samples)
    for _ in range(random.integers(1, 4)):
        if random.random() < 0.35:
            gains = np.abs(np.fft.rfft(clip, size))  # with random phases, a voice becomes a murmur
        else:
            octaves = np.log2(np.fft.rfftfreq(size, 1 / rate) / 50 + 1)
            bumps = np.interp(octaves, np.arange(10), random.normal(0, 5, 10))
            gains = 10 ** ((random.uniform(-8, 1) * octaves + bumps) / 20)
        layer = np.fft.irfft(gains * np.exp(2j * np.pi * random.random(len(gains))))[:samples]
        turns = 1 + round(samples / rate * 10 ** random.uniform(-0.5, 1))
        total += _with_unit_power(layer * np.exp(random.random() * _wander(samples, turns, random)))
    return _with_unit_power(total)


def _crowd(clips: Sequence[Wave], samples: int, rate: int, random: Generator) -> Signal:
    """Many voices at once in a room, as in a café. Each is played backwards, so that no word is in it."""
    total = np.zeros(samples)
    for _ in range(random.integers(5, 16)):
        clip = clips[int(random.integers(len(clips)))]
        if len(clip):
            places = (random.integers(len(clip)) - np.arange(samples) * random.uniform(0.75, 1.15)) % len(clip)
            total += _with_unit_power(np.interp(places, np.arange(len(clip)), clip)) * random.uniform(0.3, 1)
    time = np.arange(round(random.uniform(0.2, 1.0) * rate)) / rate
    echo = random.normal(size=len(time)) * np.exp(-7 * time / time[-1])
    echo[0] += random.uniform(0, 30)  # the direct sound
    size = 1 << (samples + len(echo)).bit_length()
    muffling = 1 / (1 + np.fft.rfftfreq(size, 1 / rate) / 10 ** random.uniform(2.8, 4))
    return _with_unit_power(np.fft.irfft(np.fft.rfft(total, size) * np.fft.rfft(echo, size) * muffling)[:samples])


def _clicks(samples: int, rate: int, random: Generator) -> Signal:
    """Knocks, drops and clinks."""
    total = np.zeros(samples)
    for start in random.integers(0, samples, 1 + round(samples / rate * 10 ** random.uniform(-0.5, 1.3))):
        seconds = 10 ** random.uniform(-2.3, -0.7)
        time = np.arange(min(round(seconds * rate), samples - start)) / rate
        ring = np.sin(2 * np.pi * random.uniform(100, 6000) * time)
        sound = ring + random.normal(0, random.random(), len(time))
        total[start : start + len(time)] += random.random() * sound * np.exp(-5 * time / seconds)
    return total


def _tones(samples: int, rate: int, random: Generator) -> Signal:
    """Hums, beeps and chirps."""
    turns = 1 + round(samples / rate * 10 ** random.uniform(-0.5, 1.2))
    pitch = 10 ** random.uniform(1.7, 3.6) * np.exp(random.choice([0, 0.05, 0.3]) * _wander(samples, turns, random))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    tone = np.sum([np.sin(harmonic * phase) * random.random() / harmonic for harmonic in (1, 2, 3)], axis=0)
    return tone * (_wander(samples, turns, random) + random.uniform(-0.5, 3)).clip(0, 1)
