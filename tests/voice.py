"""Synthesises a voice that silero-vad detects as speech: a buzz with moving formants, in syllables."""

import numpy as np

RATE = 16_000
# The first three formants of five vowels, in hertz.
_VOWELS = np.array([(730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (570, 840, 2410), (440, 1020, 2240)])


def talk(seconds, seed=0):
    """Returns a wave of the voice, which changes its vowel and its pitch every 0.2 s."""
    random = np.random.default_rng(seed)
    time = np.arange(round(seconds * RATE)) / RATE
    turns = np.arange(0, seconds + 0.4, 0.2)
    pitch = np.interp(time, turns, random.uniform(105, 150, len(turns)))
    vowels = _VOWELS[(np.cumsum(random.integers(1, len(_VOWELS), len(turns)))) % len(_VOWELS)]
    formants = [np.interp(time, turns, track) for track in vowels.T]
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    wave = np.zeros(len(time))
    for harmonic in range(1, 30):
        gain = sum(1 / (1 + ((harmonic * pitch - formant) / 70) ** 2) for formant in formants)
        wave += gain * np.sin(harmonic * phase) / harmonic**0.7
    wave *= 0.55 - 0.45 * np.cos(2 * np.pi * 4.3 * time)  # 4.3 syllables a second
    return (0.4 * wave / np.abs(wave).max()).astype(np.float32)


def hiss(seconds, seed=0):
    """Returns quiet white noise, as in a pause."""
    return np.random.default_rng(seed).normal(0, 0.001, round(seconds * RATE)).astype(np.float32)
