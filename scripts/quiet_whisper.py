"""Whether a tuned Whisper stays as quiet as its base on audio without speech, and what that costs in WER.

python -m scripts.quiet_whisper [TUNE]... [--keep FOLDER] [--noise train]
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import soundfile
import typer

from accel_asr import scoring
from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.data.utterance import Utterance
from scripts import measuring

DATA = Path(__file__).parent.parent.parent / "shared" / "data"
BASE = "openai/whisper-tiny"
RATE = 16_000
NOISE_CLIPS, SILENT_SECONDS = 27, (1, 5, 20)
MOST_WER_GAP = 1.0  # points
TUNES = {"default": (), "speech-only": ("augment.no_speech_share=0",)}


def write_corpus(folder: Path) -> Path:
    """Every fifth training utterance of speechocean, which makes 400, and its whole validation and test sets."""
    folder.mkdir(parents=True)
    for name, step in (("train", 5), ("valid", 1), ("test", 1)):
        utterances = read_manifest(DATA / f"speechocean/{name}.jsonl")[::step]
        rows = ({"key": one.key, "source": str(one.path), "target": one.target} for one in utterances)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_clips(folder: Path, split: str) -> list[Path]:
    """Clips of 2 to 10 s from evenly spaced places in the noise recordings, and digital silence."""
    folder.mkdir(parents=True)
    recordings = [audio_io.load(Utterance("", str(path)), RATE) for path in sorted((DATA / "noise" / split).iterdir())]
    waves = [np.zeros(seconds * RATE, np.float32) for seconds in SILENT_SECONDS]
    for number in range(NOISE_CLIPS):
        recording = recordings[number % len(recordings)]
        samples = min((2, 5, 10)[number // len(recordings) % 3] * RATE, len(recording))
        start = (len(recording) - samples) * number // NOISE_CLIPS
        waves.append(recording[start : start + samples])
    paths = [folder / f"{number}.wav" for number in range(len(waves))]
    for path, wave in zip(paths, waves, strict=True):
        soundfile.write(path, wave, RATE)
    return paths


def words(text: str) -> int:
    return len(scoring.normalize(text, "basic").split())


def invented_words(model: str | Path, clips: list[Path], export: Path) -> dict[str, int]:
    """In `transcribe`, and in faster-whisper with no option at all."""
    import ctranslate2
    from faster_whisper import WhisperModel

    ours = measuring.command("transcribe", model, *clips, capture=True).decode()
    measuring.command("export", model, "--format", "ctranslate2", "-o", export)
    ctranslate2.set_random_seed(0)
    runtime = WhisperModel(str(export))
    theirs = " ".join(segment.text for clip in clips for segment in runtime.transcribe(str(clip))[0])
    return {"transcribe": words(ours), "faster-whisper": words(theirs)}


def main(
    tunes: Annotated[list[str] | None, typer.Argument(help="Default: default and speech-only.")] = None,
    keep: Annotated[Path | None, typer.Option(help="A new folder for the clips and the runs.")] = None,
    noise: Annotated[str, typer.Option(help="The noise to score on. Choose settings with train.")] = "test",
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        clips = write_clips(folder / "clips", noise)
        measuring.command("init", write_corpus(folder / "corpus"), "--pretrained", BASE, "-o", folder / "job.toml")
        invented = {"base": invented_words(BASE, clips, folder / "base-ct2")}
        wer = {}
        for name in tunes or TUNES:
            run = measuring.train(folder / "job.toml", folder / name, *TUNES[name])
            invented[name] = invented_words(run.path, clips, folder / f"{name}-ct2")
            wer[name] = run.events("test")[0]["wer"]
            wer["base"] = run.events("base")[0]["wer"]
    for name, counts in invented.items():
        print(f"{name:<12} test WER {wer[name]:5.2f}%  words for {len(clips)} clips without speech: {counts}")
    is_louder = any(count > invented["base"][runtime] for runtime, count in invented.get("default", {}).items())
    costs_too_much = wer.keys() >= TUNES.keys() and wer["default"] > wer["speech-only"] + MOST_WER_GAP
    raise SystemExit(is_louder or costs_too_much)


if __name__ == "__main__":
    typer.run(main)
