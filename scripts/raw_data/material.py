"""Makes long recordings from the short clips of a corpus, and writes manifests of clips."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import soundfile
import typer

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.data.utterance import Utterance
from scripts import measuring

WAV2VEC2 = "facebook/wav2vec2-base-960h"
WHISPER_TINY = "openai/whisper-tiny"
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
SAMPLE_RATE = 16_000

Tuning = Annotated[bool, typer.Option("--tuning", help="Score training or validation data, and not the test split.")]
Precision = Annotated[str, typer.Option(help="The models' precision. bf16 is much faster on cores that have it.")]
Models = Annotated[list[str] | None, typer.Argument(help="The models to measure, in place of the usual ones.")]

_NOISE_AMPLITUDE = 3e-4  # in the gaps, about 70 dB below full scale


class Model(NamedTuple):
    """A model to measure."""

    name: str
    precision: str

    @property
    def settings(self) -> list[str]:
        """The values of `--set`. A multilingual Whisper is told the language."""
        return [f"decode.precision={self.precision}", *(["model.language=en"] if "whisper" in self.name else [])]

    @property
    def arguments(self) -> list[str]:
        """The words that give this model to a command."""
        return [self.name, *measuring.set_options(self.settings)]


class Sentence(NamedTuple):
    """A clip, and where it lies in a recording."""

    clip: Utterance
    start: float
    end: float


def read_split(corpus: str, split: str) -> list[Utterance]:
    return read_manifest(measuring.SHARED_DATA / corpus / f"{split}.jsonl")


def take_seconds(clips: Iterable[Utterance], seconds: float) -> list[Utterance]:
    """Returns the first clips, as many as reach that length together."""
    taken: list[Utterance] = []
    for clip in clips:
        if seconds <= 0:
            break
        taken.append(clip)
        seconds -= clip.duration or 0.0
    return taken


def join_clips(
    path: Path, clips: Sequence[Utterance], gap_seconds: tuple[float, float], seed: int = 0
) -> list[Sentence]:
    """Writes one recording, in which each clip follows a gap of a random length in that range."""
    random = np.random.default_rng(seed)
    sentences = []
    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, channels=1) as file:
        for clip in clips:
            file.write(random.normal(0, _NOISE_AMPLITUDE, round(random.uniform(*gap_seconds) * SAMPLE_RATE)))
            start = file.frames / SAMPLE_RATE
            file.write(audio_io.load(clip, SAMPLE_RATE).clip(-1, 1))
            sentences.append(Sentence(clip, start, file.frames / SAMPLE_RATE))
    return sentences


def write_manifest(path: Path, clips: Iterable[Utterance]) -> Path:
    rows = ({"key": clip.key, "source": str(clip.path.resolve()), "target": clip.target} for clip in clips)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def report(name: str, scores: dict[str, float], minimums: dict[str, float]) -> bool:
    """Prints the scores, and returns whether each of those in `minimums` reaches its own."""
    missed = [key for key, minimum in minimums.items() if not scores[key] >= minimum]
    rounded = {key: round(score, 4) for key, score in scores.items()}
    print(name, json.dumps(rounded), f"MISSED: {missed}" if missed else "", flush=True)
    return not missed
