"""Generates made-up speech for tests and benchmarks, in which each letter is a tone. A tiny model learns it quickly."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

LETTERS = "abcde "
LETTER_SECONDS = 0.09

_SAMPLE_RATE = 16_000
_LOWEST_PITCH_HZ = 300
_PITCH_STEP_HZ = 450
_PITCHES = 7  # a character that is not in LETTERS gets one of these by its code point
_TONE_AMPLITUDE = 0.3
_NOISE_AMPLITUDE = 0.003


def texts(count: int, seed: int = 0, longest: int = 9) -> list[str]:
    """Returns random transcripts of 1 to `longest` characters from LETTERS, with single spaces between the words."""
    random = np.random.default_rng(seed)
    transcripts = []
    for _ in range(count):
        length = random.integers(1, longest + 1)
        words = "".join(random.choice(list(LETTERS), length)).split()
        transcripts.append(" ".join(words) or "a")
    return transcripts


def _pitch_of(letter: str) -> int:
    step = LETTERS.index(letter) if letter in LETTERS else ord(letter) % _PITCHES
    return _LOWEST_PITCH_HZ + _PITCH_STEP_HZ * step


def speak(text: str, rate: int = _SAMPLE_RATE, seed: int = 0) -> NDArray[np.float64]:
    """Returns the audio for a text: a tone for each letter, a letter's length of silence at each end, faint noise."""
    time = np.arange(round(LETTER_SECONDS * rate)) / rate
    envelope = np.hanning(len(time))
    tones = [_TONE_AMPLITUDE * np.sin(2 * np.pi * _pitch_of(letter) * time) * envelope for letter in text]
    silence = np.zeros_like(time)
    wave = np.concatenate([silence, *tones, silence])
    return wave + np.random.default_rng(seed).normal(0, _NOISE_AMPLITUDE, len(wave))


def write_corpus(manifest: Path, sentences: Sequence[str], rate: int = _SAMPLE_RATE) -> Path:
    """Writes a manifest, and a WAV file for each sentence in a folder named after it. Returns the manifest's path."""
    name = manifest.stem
    (manifest.parent / name).mkdir(parents=True, exist_ok=True)
    rows = []
    for number, text in enumerate(sentences):
        source = f"{name}/{number}.wav"
        soundfile.write(manifest.parent / source, speak(text, rate, number), rate)
        rows.append(json.dumps({"key": f"{name}-{number}", "source": source, "target": text}, ensure_ascii=False))
    manifest.write_text("\n".join(rows) + "\n", encoding="utf-8")
    return manifest


def write_recording(path: Path, sentences: Sequence[str], pauses: Sequence[float]) -> list[tuple[float, float, str]]:
    """Writes one recording at 16 kHz, in which each sentence follows its pause of that many seconds.

    Returns a subtitle cue for each sentence: its start and its end in seconds, and its text.
    """
    parts = []
    cues = []
    seconds = 0.0  # of the recording so far
    for number, (text, pause) in enumerate(zip(sentences, pauses, strict=True)):
        silence = np.zeros(round(pause * _SAMPLE_RATE))
        speech = speak(text, seed=number)
        parts += [silence, speech]
        # A cue leaves out the silence that `speak` adds at each end.
        start = seconds + pause + LETTER_SECONDS
        seconds += (len(silence) + len(speech)) / _SAMPLE_RATE
        cues.append((round(start, 3), round(seconds - LETTER_SECONDS, 3), text))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(parts), _SAMPLE_RATE)
    return cues
