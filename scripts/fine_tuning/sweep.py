"""Compares fine-tuning settings on the validation sets of several corpora. It reads no test set.

    python -m scripts.fine_tuning.sweep MODEL [SETTINGS]... [--corpus NAME]... [--lora]

Each SETTINGS is one run's changes to the family's defaults, such as "optim.lr=1e-4 train.epochs=6". The word "default"
changes nothing. Each corpus is cut to at most 26 minutes, and a run has three epochs unless it says otherwise.
Held-out sentences of LibriSpeech show what the run forgets. The last checkpoint is scored, with no average or blend.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import tomlkit
import typer

from accel_asr.data.manifests import read_manifest
from accel_asr.data.utterance import Utterance
from accel_asr.models.registry import family_for_pretrained
from scripts import measuring
from scripts.measuring import SHARED_DATA

_EPOCHS = 3
_NEVER = 10**9  # steps between validations. A run always validates its last step.


class Corpus(NamedTuple):
    train: str  # a manifest in the shared data
    train_rows: slice
    valid: str
    valid_rows: slice
    language: str = "en"


CORPORA = {
    "speechocean": Corpus("speechocean/train.jsonl", slice(0, None, 5), "speechocean/valid.jsonl", slice(None)),
    "an4": Corpus("an4/fit.jsonl", slice(0, None, 2), "an4/valid.jsonl", slice(None)),
    "aishell1": Corpus("aishell1/train.jsonl", slice(0, None, 2), "aishell1/train.jsonl", slice(1, None, 6), "zh"),
    # Single words with no silence around them, which is the hard case for a short margin in Whisper's window.
    "fsdd": Corpus("fsdd/train.jsonl", slice(0, None, 3), "fsdd/valid.jsonl", slice(None)),
}
_UNRELATED = "librispeech/train.jsonl"
_UNRELATED_ROWS = slice(0, None, 4)


def write_manifest(path: Path, utterances: Sequence[Utterance], language: str) -> str:
    rows = [{"key": row.key, "source": str(row.path), "target": row.target, "language": language} for row in utterances]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


def write_job(folder: Path, model: str, corpus: Corpus, lora: bool) -> Path:
    """Writes the corpus's manifests and a job into a new folder, and returns the job's file."""
    folder.mkdir(parents=True, exist_ok=True)
    train = read_manifest(SHARED_DATA / corpus.train)[corpus.train_rows]
    valid = read_manifest(SHARED_DATA / corpus.valid)[corpus.valid_rows]
    unrelated = read_manifest(SHARED_DATA / _UNRELATED)[_UNRELATED_ROWS]
    job = {
        "data": {
            "train": write_manifest(folder / "train.jsonl", train, corpus.language),
            "valid": {
                "own": write_manifest(folder / "valid.jsonl", valid, corpus.language),
                "librispeech": write_manifest(folder / "unrelated.jsonl", unrelated, "en"),
            },
        },
        "model": {"family": family_for_pretrained(model, "MODEL"), "pretrained": model}
        | ({"lora": True} if lora else {}),
        "train": {"epochs": _EPOCHS, "valid_every": _NEVER, "valid_at_start": False},
        "checkpoint": {"average_best": 0},
        "decode": {"normalize": "english" if corpus.language == "en" else "basic"},
        "log": {"trackers": []},
    }
    (folder / "job.toml").write_text(tomlkit.dumps(job))
    return folder / "job.toml"


def main(
    model: Annotated[str, typer.Argument(help="A hub id.")],
    variants: Annotated[list[str] | None, typer.Argument(metavar="SETTINGS")] = None,
    corpora: Annotated[list[str] | None, typer.Option("--corpus", help="Default: all.")] = None,
    lora: bool = False,
    keep: Annotated[Path | None, typer.Option(help="A folder for the runs.")] = None,
) -> None:
    """Prints a line for each run, as soon as it has ended."""
    for variant in variants or ["default"]:
        for name in corpora or CORPORA:
            with tempfile.TemporaryDirectory() as temporary:
                folder = (keep or Path(temporary)).absolute() / name
                job = write_job(folder, model, CORPORA[name], lora)
                settings = [] if variant == "default" else variant.split()
                run = measuring.train(job, folder / "_".join(variant.split()), *settings)
                own, unrelated = run.events("valid")
                metric = run.job["checkpoint"]["metric"]
            print(
                f"Sweep: {name}, {variant}: {metric.upper()} {own[metric]:.2f}%, loss {own['loss']:.3f}; "
                f"LibriSpeech WER {unrelated['wer']:.2f}%; {run.seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
