"""A generated corpus for tests and benchmarks, in which each letter is a tone. A tiny model learns it in seconds."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

LETTERS = "abcde "
LETTER_SECONDS = 0.09


def texts(count: int, seed: int = 0, longest: int = 9) -> list[str]:
    random = np.random.default_rng(seed)
    drawn = ("".join(random.choice(list(LETTERS), random.integers(1, longest + 1))) for _ in range(count))
    return [" ".join(text.split()) or "a" for text in drawn]


def speak(text: str, rate: int = 16_000, seed: int = 0) -> NDArray[np.float64]:
    time = np.arange(round(LETTER_SECONDS * rate)) / rate
    pitches = [300 + 450 * (LETTERS.index(letter) if letter in LETTERS else ord(letter) % 7) for letter in text]
    tones = [0.3 * np.sin(2 * np.pi * pitch * time) * np.hanning(len(time)) for pitch in pitches]
    wave = np.concatenate([0 * time, *tones, 0 * time])
    return wave + np.random.default_rng(seed).normal(0, 0.003, len(wave))


def write_corpus(manifest: Path, sentences: Sequence[str], rate: int = 16_000) -> Path:
    """The audio goes into a folder named after the manifest."""
    name, rows = manifest.stem, []
    (manifest.parent / name).mkdir(parents=True, exist_ok=True)
    for number, text in enumerate(sentences):
        source = f"{name}/{number}.wav"
        soundfile.write(manifest.parent / source, speak(text, rate, number), rate)
        rows.append(json.dumps({"key": f"{name}-{number}", "source": source, "target": text}, ensure_ascii=False))
    manifest.write_text("\n".join(rows) + "\n", encoding="utf-8")
    return manifest


def write_recording(path: Path, sentences: Sequence[str], pauses: Sequence[float]) -> list[tuple[float, float, str]]:
    """Each sentence after its pause, at 16 kHz. Returns the cues."""
    parts, cues, at = [], [], 0.0
    for number, (text, pause) in enumerate(zip(sentences, pauses, strict=True)):
        parts += [np.zeros(round(pause * 16_000)), speak(text, seed=number)]
        start, at = at + pause + LETTER_SECONDS, at + (len(parts[-2]) + len(parts[-1])) / 16_000
        cues.append((round(start, 3), round(at - LETTER_SECONDS, 3), text))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(parts), 16_000)
    return cues
