"""Tunes whisper-tiny on speechocean with `init`'s job, and checks what it gains, what it forgets, and what noise adds.

    python -m scripts.fine_tuning.carry_over [KEY=VALUE]... [--no-noise] [--keep FOLDER]

The second run is the same job with `augment.noise`. Any KEY=VALUE changes both runs.
Every WER is on a test set, with the `english` normaliser.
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
from accel_asr.run_dir.hypotheses import read_hypotheses
from accel_asr.run_dir.layout import RunDir
from scripts import measuring
from scripts.accuracy import Figure
from scripts.measuring import SHARED_DATA, WHISPER_SAMPLE_RATE

_BASE_MODEL = "openai/whisper-tiny"
_TEST = SHARED_DATA / "speechocean/test.jsonl"
_UNRELATED_TEST = SHARED_DATA / "librispeech/test.jsonl"
_TEST_DECIBELS = 5

# Each target is the most errors that a model may make, as a share of those of the model that it is compared with.
_MAX_OWN_ERRORS = 0.6  # the tune against its base
_MAX_UNRELATED_ERRORS = 1.2
_MAX_NOISY_ERRORS = 0.85  # the tune with noise against the one without
_MAX_CLEAN_ERRORS = 1.03


def write_noisy_copy(manifest: Path, noise_folder: Path, folder: Path) -> Path:
    """Mixes each clip with a random excerpt of the noises, which take turns."""
    folder.mkdir(parents=True)
    noises = [audio_io.load(Utterance("", str(path)), WHISPER_SAMPLE_RATE) for path in sorted(noise_folder.iterdir())]
    random = np.random.default_rng(0)
    lines = []
    for number, utterance in enumerate(read_manifest(manifest)):
        speech = audio_io.load(utterance, WHISPER_SAMPLE_RATE)
        recording = noises[number % len(noises)]
        noise = np.resize(np.roll(recording, random.integers(len(recording))), len(speech))
        mixed = speech + noise * np.linalg.norm(speech) / np.linalg.norm(noise) / 10 ** (_TEST_DECIBELS / 20)
        soundfile.write(folder / f"{number}.wav", mixed / max(1, abs(mixed).max()), WHISPER_SAMPLE_RATE)
        lines.append(json.dumps({"key": utterance.key, "source": f"{number}.wav", "target": utterance.target}) + "\n")
    (folder / "noisy.jsonl").write_text("".join(lines))
    return folder / "noisy.jsonl"


def measure_wer(model: str | Path, manifest: Path) -> float:
    return measuring.evaluate(model, manifest, "decode.normalize=english", "model.language=en")["wer"]


def rescore_test(run: measuring.Run) -> float:
    """Returns the WER of the hypotheses that the run wrote for its own test set."""
    pairs = [(row.reference, row.hypothesis) for row in read_hypotheses(RunDir(run.path), "test", "test")]
    wer = scoring.error_rates(pairs, "english")["wer"]
    assert wer is not None
    return wer


def _compare(name: str, wer: float, other_name: str, other_wer: float, max_share: float) -> list[Figure]:
    return [Figure(other_name, other_wer), Figure(name, wer, max_share * other_wer)]


def measure_forgetting(run: measuring.Run) -> list[Figure]:
    own_base = measure_wer(_BASE_MODEL, _TEST)
    unrelated_base = measure_wer(_BASE_MODEL, _UNRELATED_TEST)
    unrelated = measure_wer(run.path, _UNRELATED_TEST)
    return [
        Figure("the base's weight", run.events("test")[0].get("base_weight", 0)),
        Figure("seconds", run.seconds),
        *_compare("speechocean, tuned", rescore_test(run), "speechocean, base", own_base, _MAX_OWN_ERRORS),
        *_compare("LibriSpeech, tuned", unrelated, "LibriSpeech, base", unrelated_base, _MAX_UNRELATED_ERRORS),
    ]


def measure_noise(plain: measuring.Run, with_noise: measuring.Run, noisy_test: Path) -> list[Figure]:
    noisy = [measure_wer(run.path, noisy_test) for run in (with_noise, plain)]
    clean = [rescore_test(run) for run in (with_noise, plain)]
    return [
        Figure("the base's weight, with noise", with_noise.events("test")[0].get("base_weight", 0)),
        *_compare("noisy, tuned with noise", noisy[0], "noisy, tuned without", noisy[1], _MAX_NOISY_ERRORS),
        *_compare("clean, tuned with noise", clean[0], "clean, tuned without", clean[1], _MAX_CLEAN_ERRORS),
    ]


def _show(figures: list[Figure]) -> list[Figure]:
    for figure in figures:
        print(f"{figure.name:<32}{figure.value:>8.2f}{figure.format_verdict()}", flush=True)
    return figures


def main(
    changes: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE")] = None,
    noise: Annotated[bool, typer.Option(help="Whether to train with noise too.")] = True,
    keep: Annotated[Path | None, typer.Option(help="A new folder for the runs.")] = None,
) -> None:
    """Prints the figures. The exit code is 1 if any misses its target."""
    changes = changes or []
    with tempfile.TemporaryDirectory() as temporary:
        folder = (keep or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        job = folder / "job.toml"
        measuring.run_command("init", _TEST.parent, "--pretrained", _BASE_MODEL, "-o", job)
        plain = measuring.train(job, folder / "plain", *changes)
        figures = _show(measure_forgetting(plain))
        if noise:
            # The second setting only spares it the base's test, which the first run has made.
            settings = (f"augment.noise={SHARED_DATA / 'noise/train'}", "train.valid_at_start=false")
            with_noise = measuring.train(job, folder / "with-noise", *changes, *settings)
            noisy_test = write_noisy_copy(_TEST, SHARED_DATA / "noise/test", folder / "noisy-test")
            figures += _show(measure_noise(plain, with_noise, noisy_test))
    if any(figure.value > figure.limit for figure in figures):
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
