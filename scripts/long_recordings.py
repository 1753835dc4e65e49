"""Tune whisper-tiny on long recordings with subtitles, and compare it with its base in faster-whisper.

python -m scripts.long_recordings [WINDOW]... [--keep FOLDER]
"""

import itertools
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import soundfile
import typer
from rapidfuzz.distance import Levenshtein

from accel_asr import scoring
from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.subtitles import read_subtitles
from accel_asr.data.utterance import Utterance
from accel_asr.reporting.transcripts import Format, Segment, transcript
from scripts import measuring

AN4 = measuring.EXAMPLES.parent.parent / "shared/data/an4"
BASE = "openai/whisper-tiny"
RATE = 8000
CLIPS_A_RECORDING = 55
TEST_SECONDS = 300


def speech_bounds(wave: audio_io.Wave) -> tuple[float, float]:
    """From the first to the last 20 ms within 25 dB of the loudest."""
    power = wave[: len(wave) // 160 * 160].reshape(-1, 160).var(1)
    loud = np.flatnonzero(power > power.max() / 10**2.5)
    return loud[0] * 0.02, (loud[-1] + 1) * 0.02


def write_recording(path: Path, clips: Sequence[Utterance], seed: int, most_seconds: float = np.inf) -> None:
    """A stereo call: each clip on one side, after a pause of up to 1.5 s or, now and then, of 12 to 40 s."""
    random, parts, cues, at = np.random.default_rng(seed), [], list[Segment](), 0.0
    for number, clip in enumerate(clips):
        pause = random.uniform(12, 40) if number % 20 == 10 else random.uniform(0, 1.5)
        wave = audio_io.load(clip, RATE)
        if at + pause + len(wave) / RATE > most_seconds:
            break
        part = np.zeros((round(pause * RATE) + len(wave), 2), np.float32)
        part[-len(wave) :, random.integers(2)] = wave
        start, end = (at + round(pause * RATE) / RATE + one for one in speech_bounds(wave))
        cues.append((start, end, clip.target))
        parts.append(part)
        at += len(part) / RATE
    samples = np.concatenate(parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples + random.normal(0, 3e-4, samples.shape), RATE)
    path.with_suffix(".srt").write_text(transcript("", "", cues, Format.SRT), encoding="utf-8")


def write_corpus(folder: Path) -> None:
    """Every other training speaker, and one recording each of the validation and the test speakers."""
    speakers = [list(one) for _, one in itertools.groupby(read_manifest(AN4 / "fit.jsonl"), lambda one: one.speaker)]
    clips = [clip for speaker in speakers[::2] for clip in speaker]
    for number, start in enumerate(range(0, len(clips), CLIPS_A_RECORDING)):
        write_recording(folder / f"calls/{number}.wav", clips[start : start + CLIPS_A_RECORDING], number)
    for seed, name in enumerate(("valid", "test"), 100):
        clips = read_manifest(AN4 / f"{name}.jsonl")
        order = np.random.default_rng(seed).permutation(len(clips))
        write_recording(folder / f"scored/{name}.wav", [clips[row] for row in order], seed, TEST_SECONDS)


def score(model: Path, recording: Path) -> dict[str, float]:
    """With faster-whisper's own defaults, but for the language."""
    import ctranslate2
    from faster_whisper import WhisperModel

    ctranslate2.set_random_seed(0)
    found = [(one.start, one.end, one.text) for one in WhisperModel(str(model)).transcribe(str(recording), "en")[0]]
    cues = [(one.start, one.end, one.text) for one in read_subtitles(recording.with_suffix(".srt")).cues]
    reference, hypothesis = (
        scoring.normalize(" ".join(one[2] for one in side), "basic").split() for side in (cues, found)
    )
    # Each start and end is held against the nearest true one, so joining cues into one segment costs nothing.
    errors = [min(abs(one[side] - cue[side]) for cue in cues) for one in found for side in (0, 1)]
    silent = [text for start, end, text in found if not any(start < cue[1] and cue[0] < end for cue in cues)]
    return {
        "wer": 100 * Levenshtein.distance(reference, hypothesis) / len(reference),
        "time_error": statistics.median(errors),
        "invented": len(scoring.normalize(" ".join(silent), "basic").split()),
        "segments": len(found),
        "cues": len(cues),
    }


def main(
    windows: Annotated[list[str] | None, typer.Argument(help="Default: trimmed and full.")] = None,
    keep: Annotated[Path | None, typer.Option(help="A new folder for the recordings and the runs.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, results = keep or Path(scratch), {}
        write_corpus(folder)
        measuring.command("init", folder / "calls", "--pretrained", BASE, "-o", folder / "job.toml")
        for name in ("base", *(windows or ("trimmed", "full"))):
            run = (
                None if name == "base" else measuring.train(folder / "job.toml", folder / name, f"model.window={name}")
            )
            measuring.command(
                "export", run.path if run else BASE, "--format", "ctranslate2", "-o", folder / f"{name}-ct2"
            )
            for scored in ("valid", "test"):
                figures = score(folder / f"{name}-ct2", folder / f"scored/{scored}.wav")
                results[name, scored] = figures | ({"seconds": run.seconds} if run else {})
                print(name, scored, json.dumps(results[name, scored]), flush=True)
    base, limits = results["base", "test"], {"wer": 1 / 4, "time_error": 1, "invented": 1}
    tuned = (one for (name, scored), one in results.items() if name != "base" and scored == "test")
    raise SystemExit(any(one[name] > share * base[name] for one in tuned for name, share in limits.items()))


if __name__ == "__main__":
    typer.run(main)
