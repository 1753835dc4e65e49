"""Compares settings for training from scratch, on speakers held out of AN4's training set. It reads no test set.

    python -m scripts.an4_settings [SETTINGS]... [--seed N]...

Each SETTINGS is one run's changes to examples/an4.toml, such as "model.attention=true train.epochs=50". The word
"default" changes nothing. The example's own validation set has only 61 utterances, which is too few to choose by.
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import tomlkit
import typer

from scripts import measuring

_CORPUS = measuring.SHARED_DATA / "an4"
_HELD_OUT_SPEAKERS = slice(2, None, 5)  # 15 of the 74, in alphabetical order


def write_job(folder: Path) -> Path:
    """Writes the two manifests and the example's job for them, and returns the job's file."""
    rows = [json.loads(line) for line in (_CORPUS / "train.jsonl").read_text().splitlines()]
    held_out = sorted({row["speaker"] for row in rows})[_HELD_OUT_SPEAKERS]
    for row in rows:
        with (folder / ("valid.jsonl" if row["speaker"] in held_out else "train.jsonl")).open("a") as manifest:
            print(json.dumps(row | {"source": str(_CORPUS / row["source"])}), file=manifest)
    job = tomlkit.parse((measuring.EXAMPLES / "an4.toml").read_text())
    job["data"] = {"train": "train.jsonl", "valid": "valid.jsonl"}
    (folder / "job.toml").write_text(tomlkit.dumps(job))
    return folder / "job.toml"


def main(
    variants: Annotated[list[str] | None, typer.Argument(metavar="SETTINGS")] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="Default: 0, 1 and 2.")] = None,
) -> None:
    """Prints the scores of each run's average, as soon as it has ended."""
    for variant in variants or ["default"]:
        for seed in seeds or range(3):
            with tempfile.TemporaryDirectory() as folder:
                settings = [] if variant == "default" else variant.split()
                run = measuring.train(write_job(Path(folder)), Path(folder, "run"), f"seed={seed}", *settings)
                (average,) = run.events("average")
            scores = f"WER {average['wer']:.2f}%, loss {average['loss']:.3f}"
            print(f"AN4: {variant}, seed {seed}: {scores}; {run.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    typer.run(main)
