"""Checks that a fine-tuned Whisper invents no more words for audio without speech than its base model does.

    python -m scripts.quiet_whisper [TUNE]... [--keep FOLDER] [--noise train]

By default, fine-tuning mixes in examples without speech (`augment.no_speech_share`). This trains with and without
them, and also checks that they cost little WER.
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import soundfile
import typer

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.data.utterance import Utterance
from scripts import measuring
from scripts.measuring import SHARED_DATA, WHISPER_SAMPLE_RATE

_BASE_MODEL = "openai/whisper-tiny"
_TUNES = {"default": (), "speech-only": ("augment.no_speech_share=0",)}  # the job settings of each fine-tuning run
_MAX_WER_GAP = 1.0  # between the two runs, in percentage points
_NOISE_CLIPS = 27
_NOISE_CLIP_SECONDS = (2, 5, 10)
_SILENT_CLIP_SECONDS = (1, 5, 20)


def write_corpus(folder: Path) -> Path:
    """Writes manifests of every fifth training utterance of speechocean (400), and of its other two sets in full."""
    folder.mkdir(parents=True)
    for split, stride in (("train", 5), ("valid", 1), ("test", 1)):
        with (folder / f"{split}.jsonl").open("w") as manifest:
            for utterance in read_manifest(SHARED_DATA / f"speechocean/{split}.jsonl")[::stride]:
                row = {"key": utterance.key, "source": str(utterance.path), "target": utterance.target}
                manifest.write(json.dumps(row) + "\n")
    return folder


def write_clips_without_speech(folder: Path, noise_split: str) -> list[Path]:
    """Writes clips of digital silence, and clips from evenly spaced places in the noise recordings. Returns them."""
    folder.mkdir(parents=True)
    noise_files = sorted((SHARED_DATA / "noise" / noise_split).iterdir())
    recordings = [audio_io.load(Utterance("", str(path)), WHISPER_SAMPLE_RATE) for path in noise_files]
    waves = [np.zeros(seconds * WHISPER_SAMPLE_RATE, np.float32) for seconds in _SILENT_CLIP_SECONDS]
    for number in range(_NOISE_CLIPS):
        # The recordings take turns, and each round through them uses the next length.
        round_number, recording_number = divmod(number, len(recordings))
        recording = recordings[recording_number]
        seconds = _NOISE_CLIP_SECONDS[round_number % len(_NOISE_CLIP_SECONDS)]
        samples = min(seconds * WHISPER_SAMPLE_RATE, len(recording))
        start = (len(recording) - samples) * number // _NOISE_CLIPS
        waves.append(recording[start : start + samples])
    paths = [folder / f"{number}.wav" for number in range(len(waves))]
    for path, wave in zip(paths, waves, strict=True):
        soundfile.write(path, wave, WHISPER_SAMPLE_RATE)
    return paths


def count_invented_words(model: str | Path, clips: list[Path], export_folder: Path) -> dict[str, int]:
    """Returns how many words the model writes for the clips, in `transcribe` and in faster-whisper with no options."""
    our_text = measuring.run_command("transcribe", model, *clips, capture=True).decode()
    measuring.run_command("export", model, "--format", "ctranslate2", "-o", export_folder)
    runtime = measuring.load_in_faster_whisper(export_folder)
    runtime_texts = []
    for clip in clips:
        segments, _info = runtime.transcribe(str(clip))
        runtime_texts += [segment.text for segment in segments]
    return {
        "transcribe": len(measuring.split_into_words(our_text)),
        "faster-whisper": len(measuring.split_into_words(" ".join(runtime_texts))),
    }


def _misses_a_target(invented_words: dict[str, dict[str, int]], wer: dict[str, float]) -> bool:
    """Returns whether the default run invents more words than the base model, or has lost too much WER for that."""
    if "default" not in wer:
        return False
    if any(count > invented_words["base"][runtime] for runtime, count in invented_words["default"].items()):
        return True
    return "speech-only" in wer and wer["default"] > wer["speech-only"] + _MAX_WER_GAP


def main(
    tunes: Annotated[list[str] | None, typer.Argument(help="Default: default and speech-only.")] = None,
    keep: Annotated[Path | None, typer.Option(help="A new folder for the clips and the runs.")] = None,
    noise: Annotated[str, typer.Option(help="The noise to score on. Choose settings with train.")] = "test",
) -> None:
    """Prints each model's WER and invented words. The exit code is 1 if the default run misses a target."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep or Path(temporary)
        job = folder / "job.toml"
        clips = write_clips_without_speech(folder / "clips", noise)
        corpus = write_corpus(folder / "corpus")
        # Whisper takes some of these accented clips for other languages, so `init` must be told the language.
        measuring.run_command("init", corpus, "--pretrained", _BASE_MODEL, "-o", job, "--set", "model.language=en")
        invented_words = {"base": count_invented_words(_BASE_MODEL, clips, folder / "base-ct2")}
        wer = {}
        for name in tunes or _TUNES:
            run = measuring.train(job, folder / name, measuring.NO_BLEND, measuring.ONE_RATE, *_TUNES[name])
            invented_words[name] = count_invented_words(run.path, clips, folder / f"{name}-ct2")
            wer[name] = run.events("test")[0]["wer"]
            wer["base"] = run.events("base")[0]["wer"]
    for name, counts in invented_words.items():
        print(f"{name:<12} test WER {wer[name]:5.2f}%  words for {len(clips)} clips without speech: {counts}")
    if _misses_a_target(invented_words, wer):
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
