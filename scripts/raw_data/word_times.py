"""Measures the times and the confidences of `transcribe --words`.

python -m scripts.raw_data.word_times [MODEL]... [--tuning] [--precision P]
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer
from rapidfuzz.distance import Levenshtein

from scripts import measuring
from scripts.raw_data import material

Word = dict[str, Any]  # as `transcribe --words --json` prints it

_RECORDING_SECONDS = 300
_GAP_SECONDS = (0.3, 3.0)
_TOLERANCE_SECONDS = 0.1
_MINIMUMS = {"inside_sentence": 0.95, "auc": 0.8}


def transcribe(model: material.Model, files: Sequence[Path]) -> list[list[Word]]:
    """Returns each file's words, without case and punctuation. A word such as "sea-side" becomes two."""
    output = measuring.run_command("transcribe", *model.arguments, *files, "--words", "--json", capture=True)
    return [
        [
            word | {"word": part}
            for word in json.loads(line)["words"]
            for part in measuring.split_into_words(word["word"])
        ]
        for line in output.splitlines()
    ]


def pair_words(reference: Sequence[str], words: Sequence[Word]) -> dict[int, int]:
    """Maps the position of each word that is right or substituted to its position in the reference."""
    pairs: dict[int, int] = {}
    for opcode in Levenshtein.opcodes(reference, [word["word"] for word in words]):
        pairs.update(
            zip(range(opcode.dest_start, opcode.dest_end), range(opcode.src_start, opcode.src_end), strict=False)
        )
    return pairs


def measure_times(model: material.Model, recording: Path, sentences: Sequence[material.Sentence]) -> float:
    """Returns the share of the words that lie inside their own sentence. An inserted word may lie in any sentence."""
    reference = [
        (word, sentence) for sentence in sentences for word in measuring.split_into_words(sentence.clip.target)
    ]
    (words,) = transcribe(model, [recording])
    pairs = pair_words([word for word, _ in reference], words)
    inside = 0
    for position, word in enumerate(words):
        allowed = [reference[pairs[position]][1]] if position in pairs else sentences
        inside += any(
            start - _TOLERANCE_SECONDS <= word["start"] and word["end"] <= end + _TOLERANCE_SECONDS
            for _, start, end in allowed
        )
    return inside / len(words)


def measure_auc(model: material.Model, split: str) -> float:
    """Returns how often a right word has a higher confidence than a wrong one, on speechocean."""
    clips = material.read_split("speechocean", split)
    right: list[float] = []
    wrong: list[float] = []
    for clip, words in zip(clips, transcribe(model, [clip.path for clip in clips]), strict=True):
        reference = measuring.split_into_words(clip.target)
        pairs = pair_words(reference, words)
        for position, word in enumerate(words):
            is_right = position in pairs and reference[pairs[position]] == word["word"]
            (right if is_right else wrong).append(word["confidence"])
    return float((np.sign(np.subtract.outer(right, wrong)).mean() + 1) / 2)


def main(
    models: material.Models = None, tuning: material.Tuning = False, precision: material.Precision = "auto"
) -> None:
    """Prints each model's scores. The exit code is 1 if any misses its target."""
    clips = material.read_split("librispeech", "train" if tuning else "test")
    has_passed = True
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "sentences.flac")
        sentences = material.join_clips(recording, material.take_seconds(clips[::2], _RECORDING_SECONDS), _GAP_SECONDS)
        for name in models or (material.WAV2VEC2, material.WHISPER_TINY, material.PARAKEET):
            model = material.Model(name, precision)
            scores = {
                "inside_sentence": measure_times(model, recording, sentences),
                "auc": measure_auc(model, "valid" if tuning else "test"),
            }
            has_passed &= material.report(model.name, scores, _MINIMUMS)
    if not has_passed:
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
