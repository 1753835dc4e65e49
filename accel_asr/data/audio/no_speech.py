"""Synthesises audio that holds no speech: silence, artificial noise, or the pauses of real clips.

A model that trains on such audio with an empty transcript learns not to invent words. A resumed run must get the same
audio from the same generator, so the order of the random draws here must not change. The probabilities and the ranges
of the draws are heuristics that give varied sounds.
"""

from collections.abc import Sequence

import numpy as np
import soxr
from numpy.random import Generator
from numpy.typing import NDArray

from accel_asr.data.audio import vad
from accel_asr.data.audio.levels import Wave

# The probability of each type of result: silence, the pauses of a real clip, or a crowd (babble) over background noise.
# The remaining results are background noise alone.
_SILENCE_PROBABILITY = 0.1
_PAUSE_PROBABILITY = 0.2
_CROWD_PROBABILITY = 0.35

_EXTRA_SOUND_PROBABILITY = 0.35  # of adding clicks to the noise, and independently of adding tones
_MURMUR_PROBABILITY = 0.35  # that a layer of background noise has the spectrum of a voice
# The RMS level of the finished noise is drawn from this range, in dB relative to full scale.
_MIN_LEVEL_DB = -60.0
_MAX_LEVEL_DB = -12.0
_MIN_RMS = 1e-12  # avoids a division by zero
# The spectrum of coloured noise gets one random gain for each of these octaves.
_LOWEST_OCTAVE_HZ = 50
_OCTAVES = 10

_LOUDNESS_FRAMES_PER_SECOND = 50  # loudness is measured over 20 ms
_MIN_PAUSE_SECONDS = 0.2
_SPEECH_MARGIN_SECONDS = 0.2  # left out between a pause and the detected speech beside it
_MAX_PAUSE_LOUDNESS = 0.1  # for the loudest 20 ms of a pause, as a fraction of the loudest 20 ms of its clip

Signal = NDArray[np.float64]


def synthesize(clips: Sequence[Wave], length: int, sample_rate: int, rng: Generator) -> Wave:
    """Returns a mono wave of `length` samples that holds no speech.

    The `clips` are real speech at `sample_rate`. The result may use their pauses, their spectrum or their voices.
    """
    clip = clips[int(rng.integers(len(clips)))]
    # One draw picks the type. From 0 upwards, its ranges are silence, pauses, background noise alone, and a crowd.
    type_draw = rng.random()
    is_shorter_than_20_ms = length < sample_rate // _LOUDNESS_FRAMES_PER_SECOND
    if type_draw < _SILENCE_PROBABILITY or is_shorter_than_20_ms:
        return np.zeros(length, np.float32)
    if type_draw < _SILENCE_PROBABILITY + _PAUSE_PROBABILITY:
        pauses = extract_pauses(clip, sample_rate)
        if len(pauses):  # a clip without pauses gives noise instead
            missing_samples = max(length - len(pauses), 0)
            return np.pad(pauses, (0, missing_samples), "symmetric")[:length]  # repeats them, mirrored

    noise = _make_background(clip, length, sample_rate, rng)
    if type_draw >= 1 - _CROWD_PROBABILITY:
        crowd = _make_crowd(clips, length, sample_rate, rng)
        background_gain = 10 ** rng.uniform(-1.5, -0.3)  # -30 to -6 dB
        noise = crowd + noise * background_gain
    for make_sound in (_make_clicks, _make_tones):
        if rng.random() < _EXTRA_SOUND_PROBABILITY:
            sound = _normalize_power(make_sound(length, sample_rate, rng))
            sound_gain = 10 ** rng.uniform(-1, 0.5)  # -20 to +10 dB
            noise += sound * sound_gain
    level = 10 ** (rng.uniform(_MIN_LEVEL_DB, _MAX_LEVEL_DB) / 20)
    return (_normalize_power(noise) * level).clip(-1, 1).astype(np.float32)


def extract_pauses(clip: Wave, sample_rate: int) -> Wave:
    """Returns the pauses of a clip of speech, joined into one wave, which may be empty.

    A pause must also be much quieter than the speech, in case the detector has missed a word in it.
    """
    (speech_ranges,) = vad.find_speech_in_waves([soxr.resample(clip, sample_rate, vad.SAMPLE_RATE)])
    empty = clip[:0]
    if not speech_ranges:  # the detector has missed this clip's speech, so what it takes for pauses holds words
        return empty
    pause_starts = [0.0, *(end + _SPEECH_MARGIN_SECONDS for _, end in speech_ranges)]
    pause_ends = [*(start - _SPEECH_MARGIN_SECONDS for start, _ in speech_ranges), len(clip) / sample_rate]
    max_loudness = _MAX_PAUSE_LOUDNESS * _measure_peak_loudness(clip, sample_rate)
    pauses = []
    for start, end in zip(pause_starts, pause_ends, strict=True):
        pause = clip[round(start * sample_rate) : round(end * sample_rate)]
        if end - start >= _MIN_PAUSE_SECONDS and _measure_peak_loudness(pause, sample_rate) <= max_loudness:
            pauses.append(pause)
    return np.concatenate(pauses) if pauses else empty


def _measure_peak_loudness(wave: Wave, sample_rate: int) -> float:
    """Returns the standard deviation of the loudest 20 ms of a wave."""
    frame_length = sample_rate // _LOUDNESS_FRAMES_PER_SECOND
    frame_count = len(wave) // frame_length
    frames = wave[: frame_count * frame_length].reshape(-1, frame_length)
    return float(frames.std(axis=1).max(initial=0.0))


def _normalize_power(signal: Signal) -> Signal:
    """Returns the signal scaled to a root mean square of 1."""
    rms = float(np.sqrt(np.mean(signal**2)))
    return signal / max(rms, _MIN_RMS)


def _draw_event_count(seconds: float, max_log_rate: float, rng: Generator) -> int:
    """Returns how many events happen in `seconds`: at least one, at a random rate of 0.3 to 10**`max_log_rate` Hz."""
    events_per_second = 10 ** rng.uniform(-0.5, max_log_rate)
    return 1 + round(seconds * events_per_second)


def _make_random_curve(length: int, line_count: int, rng: Generator) -> Signal:
    """Returns a curve of `line_count` straight lines between points drawn from a standard normal distribution."""
    return np.interp(np.linspace(0, line_count, length), np.arange(line_count + 1), rng.normal(size=line_count + 1))


def _make_background(clip: Wave, length: int, sample_rate: int, rng: Generator) -> Signal:
    """Returns one to three layers of coloured noise that swell and fade, like wind, traffic or a distant crowd."""
    fft_size = 1 << (length - 1).bit_length()  # a power of two, since other sizes make the FFT slow
    total = np.zeros(length)
    for _ in range(rng.integers(1, 4)):
        if rng.random() < _MURMUR_PROBABILITY:
            magnitudes = np.abs(np.fft.rfft(clip, fft_size))  # with random phases, a voice becomes a murmur
        else:
            octaves = np.log2(np.fft.rfftfreq(fft_size, 1 / sample_rate) / _LOWEST_OCTAVE_HZ + 1)
            bumps_db = np.interp(octaves, np.arange(_OCTAVES), rng.normal(0, 5, _OCTAVES))
            slope_db_per_octave = rng.uniform(-8, 1)
            magnitudes = 10 ** ((slope_db_per_octave * octaves + bumps_db) / 20)
        # Random phases turn the magnitudes into noise with that spectrum.
        layer = np.fft.irfft(magnitudes * np.exp(2j * np.pi * rng.random(len(magnitudes))))[:length]
        line_count = _draw_event_count(length / sample_rate, max_log_rate=1, rng=rng)
        swell_depth = rng.random()
        envelope = np.exp(swell_depth * _make_random_curve(length, line_count, rng))
        total += _normalize_power(layer * envelope)
    return _normalize_power(total)


def _make_crowd(clips: Sequence[Wave], length: int, sample_rate: int, rng: Generator) -> Signal:
    """Returns 5 to 15 voices at once in a room, as in a café. Each is played backwards, so that it holds no word."""
    voices = np.zeros(length)
    for _ in range(rng.integers(5, 16)):
        clip = clips[int(rng.integers(len(clips)))]
        if not len(clip):
            continue
        first_position = rng.integers(len(clip))
        speed = rng.uniform(0.75, 1.15)
        # The positions run backwards through the clip, and wrap around at its start.
        positions = (first_position - np.arange(length) * speed) % len(clip)
        voice = np.interp(positions, np.arange(len(clip)), clip)
        gain = rng.uniform(0.3, 1)
        voices += _normalize_power(voice) * gain

    # The room's impulse response is noise that decays by 60 dB, which is a factor of about exp(-7).
    reverb_seconds = rng.uniform(0.2, 1.0)
    time = np.arange(round(reverb_seconds * sample_rate)) / sample_rate
    impulse_response = rng.normal(size=len(time)) * np.exp(-7 * time / time[-1])
    impulse_response[0] += rng.uniform(0, 30)  # the direct sound

    fft_size = 1 << (length + len(impulse_response)).bit_length()
    cutoff_hz = 10 ** rng.uniform(2.8, 4)  # 630 Hz to 10 kHz
    low_pass = 1 / (1 + np.fft.rfftfreq(fft_size, 1 / sample_rate) / cutoff_hz)
    spectrum = np.fft.rfft(voices, fft_size) * np.fft.rfft(impulse_response, fft_size) * low_pass
    return _normalize_power(np.fft.irfft(spectrum)[:length])


def _make_clicks(length: int, sample_rate: int, rng: Generator) -> Signal:
    """Returns knocks, drops and clinks: short noisy tones that die away, at random times."""
    total = np.zeros(length)
    click_count = _draw_event_count(length / sample_rate, max_log_rate=1.3, rng=rng)
    for start in rng.integers(0, length, click_count):
        click_seconds = 10 ** rng.uniform(-2.3, -0.7)  # 5 to 200 ms
        time = np.arange(min(round(click_seconds * sample_rate), length - start)) / sample_rate
        pitch_hz = rng.uniform(100, 6000)
        noisiness = rng.random()
        click = np.sin(2 * np.pi * pitch_hz * time) + rng.normal(0, noisiness, len(time))
        gain = rng.random()
        decay = np.exp(-5 * time / click_seconds)
        total[start : start + len(time)] += gain * click * decay
    return total


def _make_tones(length: int, sample_rate: int, rng: Generator) -> Signal:
    """Returns a hum, beeps or chirps: a tone of three harmonics, whose pitch may drift and which fades in and out."""
    line_count = _draw_event_count(length / sample_rate, max_log_rate=1.2, rng=rng)
    base_pitch_hz = 10 ** rng.uniform(1.7, 3.6)  # 50 Hz to 4 kHz
    drift_depth = rng.choice([0, 0.05, 0.3])
    pitch_hz = base_pitch_hz * np.exp(drift_depth * _make_random_curve(length, line_count, rng))
    phase = 2 * np.pi * np.cumsum(pitch_hz) / sample_rate
    tone = np.sum([np.sin(harmonic * phase) * rng.random() / harmonic for harmonic in (1, 2, 3)], axis=0)
    fading = _make_random_curve(length, line_count, rng)
    steadiness = rng.uniform(-0.5, 3)  # the higher it is, the more of the time the tone is fully on
    return tone * (fading + steadiness).clip(0, 1)
