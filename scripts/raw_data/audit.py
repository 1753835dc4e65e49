"""Corrupts 5% of a corpus's transcripts, and measures how many of those `audit` ranks in its top 7%.

python -m scripts.raw_data.audit [MODEL]... [--tuning]
"""

import itertools
import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import typer

from accel_asr.data.utterance import Utterance
from scripts import measuring
from scripts.raw_data import material

_CORRUPTED_SHARE = 0.05
_TOP_SHARE = 0.07
_MIN_FOUND = {"librispeech": 0.9, "speechocean": 0.75}
# LibriSpeech's test split alone would have only five corrupted rows.
_SPLITS = {"librispeech": ("test", "train"), "speechocean": ("test",)}
_TUNING_SPLITS = {"librispeech": ("train",), "speechocean": ("valid",)}
_PHRASE_WORDS = (3, 5)
# Each corruption, and the reason that `audit` should give for it.
_REASONS = {"swapped": "other speech", "halved": "missing words", "added": "extra words"}


def corrupt(clips: Sequence[Utterance], seed: int = 0) -> tuple[list[Utterance], dict[str, str]]:
    """Returns the clips with some wrong transcripts, and the name of each corruption by its clip's key."""
    generator = random.Random(seed)
    corrupted = list(clips)
    corruptions = {}
    candidates = [row for row, clip in enumerate(clips) if " " in clip.target]
    for row, name in zip(generator.sample(candidates, round(_CORRUPTED_SHARE * len(clips))), itertools.cycle(_REASONS)):
        words = clips[row].target.split()
        other = generator.choice([clip for clip in clips if clip.target != clips[row].target]).target.split()
        if name == "swapped":
            words = other
        elif name == "halved":
            words = words[: len(words) // 2]
        else:
            position = generator.randint(0, len(words))
            words[position:position] = other[: generator.randint(*_PHRASE_WORDS)]
        corrupted[row] = replace(clips[row], target=" ".join(words))
        corruptions[clips[row].key] = name
    return corrupted, corruptions


def measure(model: str, clips: Sequence[Utterance], folder: Path) -> dict[str, float]:
    corrupted, corruptions = corrupt(clips)
    manifest = material.write_manifest(folder / "corrupted.jsonl", corrupted)
    usage = measuring.run_measured("audit", model, manifest, "-o", folder / "audit", *material.english(model))
    ranked = material.read_rows(folder / "audit/ranked.jsonl")
    wrong = [row for row in ranked if row["key"] in corruptions]
    return {
        "rows": len(ranked),
        "corrupted": len(wrong),
        "found_in_top": sum(row["key"] in corruptions for row in ranked[: int(_TOP_SHARE * len(ranked))]) / len(wrong),
        "corrupted_suspects": sum(row["suspect"] for row in wrong),
        "other_suspects": sum(row["suspect"] for row in ranked if row["key"] not in corruptions),
        "right_reasons": sum(row["reason"] == _REASONS[corruptions[row["key"]]] for row in wrong),
        "seconds": usage.seconds,
    }


def main(models: material.Models = None, tuning: material.Tuning = False) -> None:
    """Prints the scores on each corpus. The exit code is 1 if any misses its target."""
    has_passed = True
    for model in models or [material.WAV2VEC2]:
        for corpus, splits in (_TUNING_SPLITS if tuning else _SPLITS).items():
            clips = [clip for split in splits for clip in material.read_split(corpus, split)]
            with tempfile.TemporaryDirectory() as folder:
                scores = measure(model, clips, Path(folder))
            has_passed &= material.report(f"{model} {corpus}", scores, {"found_in_top": _MIN_FOUND[corpus]})
    if not has_passed:
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
