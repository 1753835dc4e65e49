"""Corrupts 5% of a corpus's transcripts, and measures how many of those `audit` ranks in its top 7%.

python -m scripts.raw_data.audit [MODEL]... [--tuning] [--precision P]
"""

import itertools
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import typer

from accel_asr.data.utterance import Utterance
from scripts import measuring
from scripts.raw_data import material
from scripts.raw_data.corruptions import Corruption, can_corrupt, corrupt

_CORRUPTED_SHARE = 0.05
_TOP_SHARE = 0.07
_MIN_FOUND = {"librispeech": 0.9, "speechocean": 0.75}
_TUNING_SPLITS = {"librispeech": "train", "speechocean": "valid"}
# LibriSpeech's test split has room for only five corrupted rows, so it is corrupted and audited several times.
_ROUNDS = {"librispeech": 4, "speechocean": 1}
# Each corruption, and the reason that `audit` should give for it.
_REASONS = {Corruption.SWAPPED: "other speech", Corruption.HALVED: "missing words", Corruption.ADDED: "extra words"}


def corrupt_some(clips: Sequence[Utterance], seed: int) -> tuple[list[Utterance], dict[str, Corruption]]:
    """Returns the clips with some wrong transcripts, and each corruption by its clip's key."""
    generator = random.Random(seed)
    corrupted = list(clips)
    corruptions = {}
    candidates = [row for row, clip in enumerate(clips) if can_corrupt(clip)]
    for row, kind in zip(generator.sample(candidates, round(_CORRUPTED_SHARE * len(clips))), itertools.cycle(_REASONS)):
        corrupted[row] = corrupt(clips[row], kind, clips, generator)
        corruptions[clips[row].key] = kind
    return corrupted, corruptions


def measure(model: material.Model, clips: Sequence[Utterance], seed: int, folder: Path) -> dict[str, float]:
    """Corrupts and audits the clips once, and returns counts."""
    corrupted, corruptions = corrupt_some(clips, seed)
    manifest = material.write_manifest(folder / "corrupted.jsonl", corrupted)
    usage = measuring.run_measured("audit", *model.arguments, manifest, "-o", folder / "audit")
    ranked = material.read_rows(folder / "audit/ranked.jsonl")
    wrong = [row for row in ranked if row["key"] in corruptions]
    return {
        "rows": len(ranked),
        "corrupted": len(wrong),
        "corrupted_in_top": sum(row["key"] in corruptions for row in ranked[: int(_TOP_SHARE * len(ranked))]),
        "corrupted_suspects": sum(row["suspect"] for row in wrong),
        "other_suspects": sum(row["suspect"] for row in ranked if row["key"] not in corruptions),
        "right_reasons": sum(row["reason"] == _REASONS[corruptions[row["key"]]] for row in wrong),
        "seconds": usage.seconds,
    }


def main(
    models: material.Models = None, tuning: material.Tuning = False, precision: material.Precision = "auto"
) -> None:
    """Prints the scores on each corpus. The exit code is 1 if any misses its target."""
    has_passed = True
    for name in models or [material.WAV2VEC2]:
        model = material.Model(name, precision)
        for corpus, rounds in _ROUNDS.items():
            clips = material.read_split(corpus, _TUNING_SPLITS[corpus] if tuning else "test")
            counts = []
            for seed in range(rounds):
                with tempfile.TemporaryDirectory() as folder:
                    counts.append(measure(model, clips, seed, Path(folder)))
            scores: dict[str, float] = {key: sum(count[key] for count in counts) for key in counts[0]}
            scores["found_in_top"] = scores["corrupted_in_top"] / scores["corrupted"]
            has_passed &= material.report(f"{model.name} {corpus}", scores, {"found_in_top": _MIN_FOUND[corpus]})
    if not has_passed:
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
