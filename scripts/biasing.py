"""Measures what hotwords and an n-gram model gain, and what the CTC beam search costs.

python -m scripts.biasing [PART]... [--split valid] [--model ID] [--set KEY=VALUE]...
"""

import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from accel_asr.data.manifests import read_manifest
from accel_asr.engine.ranks import Ranks
from accel_asr.inference.recognizer import Recognizer
from accel_asr.scoring.alignment import align
from scripts import measuring
from scripts.accuracy import Figure, report
from scripts.arpa import write_arpa

_MODEL = "facebook/wav2vec2-base-960h"
_SPEECHOCEAN = measuring.SHARED_DATA / "speechocean"
_AN4 = measuring.SHARED_DATA / "an4"
_LIBRISPEECH_TEXT = measuring.SHARED_DATA / "librispeech" / "train.jsonl"
_RARE_WORDS = 100
_UNRELATED_WORDS = 500
_MIN_LETTERS = 5
_TIMED_FILES = 16
_TIMED_TURNS = 5


@dataclass(frozen=True)
class Trial:
    """One model on one split."""

    model: str
    split: str
    settings: Sequence[str]  # for the decoding that has hotwords or a language model
    unrelated_words: int
    folder: Path

    def evaluate(self, manifest: Path, settings: Sequence[str]) -> tuple[dict[str, Any], list[dict[str, str]]]:
        """Returns the scores, and each utterance's reference and hypothesis."""
        file = self.folder / "hypotheses.jsonl"
        options = ["--json", "--hyp", str(file), *measuring.set_options(settings)]
        scores = json.loads(measuring.run_command("evaluate", self.model, manifest, *options, capture=True))
        return scores, [json.loads(line) for line in file.read_bytes().splitlines()]


def _count_words(manifest: Path) -> Counter[str]:
    return Counter(word for row in read_manifest(manifest) for word in measuring.split_into_words(row.target))


def choose_hotwords(manifest: Path, unrelated_count: int) -> list[str]:
    """Returns rare words of the manifest, and words of LibriSpeech that it lacks. All have five letters or more.

    A word is rare if neither speechocean's training text nor LibriSpeech's has it.
    """
    spoken = _count_words(manifest)
    common = _count_words(_SPEECHOCEAN / "train.jsonl")
    other = _count_words(_LIBRISPEECH_TEXT)

    def draw(words: Collection[str], count: int) -> list[str]:
        candidates = sorted(word for word in words if word.isalpha() and len(word) >= _MIN_LETTERS)
        return random.Random(0).sample(candidates, min(count, len(candidates)))

    rare = draw(spoken.keys() - common.keys() - other.keys(), _RARE_WORDS)
    return rare + draw(other.keys() - common.keys() - spoken.keys(), unrelated_count)


def count_errors(rows: Sequence[dict[str, str]], hotwords: Collection[str]) -> Counter[str]:
    """Counts the spoken hotwords that were "missed", those "inserted" where no word was, and the "other" errors."""
    errors = Counter[str]()
    for row in rows:
        for operation, reference, hypothesis in align(row["reference"], row["hypothesis"], "basic"):
            if operation == "insert" and hypothesis in hotwords:
                errors["inserted"] += 1
            elif operation != "equal":
                errors["missed" if reference in hotwords else "other"] += 1
    return errors


def measure_hotwords(trial: Trial) -> Iterator[Figure]:
    manifest = _SPEECHOCEAN / f"{trial.split}.jsonl"
    hotwords = choose_hotwords(manifest, trial.unrelated_words)
    file = trial.folder / "hotwords.txt"
    file.write_text("\n".join(hotwords), encoding="utf-8")
    before = count_errors(trial.evaluate(manifest, [])[1], hotwords)
    scores, rows = trial.evaluate(manifest, [f"decode.hotwords={file}", *trial.settings])
    after = count_errors(rows, hotwords)
    yield Figure("hotwords", len(hotwords))
    yield Figure("times that they are spoken", scores["hotwords_spoken"])
    yield Figure("missed, greedy", before["missed"])
    yield Figure("  with hotwords", after["missed"], 0.7 * before["missed"])
    other_before = before["other"] + before["inserted"]
    yield Figure("all other errors, greedy", other_before)
    yield Figure("  with hotwords", after["other"] + after["inserted"], 1.03 * other_before)
    yield Figure("inserted hotwords among them, greedy", before["inserted"])
    yield Figure("  with hotwords", after["inserted"])
    yield Figure("recall", scores["hotword_recall"])
    yield Figure("false alarms", scores["hotword_false_alarms"])


def measure_lm(trial: Trial) -> Iterator[Figure]:
    text = _AN4 / ("train.jsonl" if trial.split == "test" else "fit.jsonl")  # the first includes the validation set
    lm = write_arpa((row.target for row in read_manifest(text)), trial.folder / "an4.arpa")
    manifest = _AN4 / f"{trial.split}.jsonl"
    before = trial.evaluate(manifest, [])[0]["wer"]
    yield Figure("WER, greedy", before)
    yield Figure(
        "  with a trigram model", trial.evaluate(manifest, [f"decode.lm={lm}", *trial.settings])[0]["wer"], 0.7 * before
    )


def measure_speed(trial: Trial) -> Iterator[Figure]:
    """Times the two methods in turns, on a model that is already loaded."""
    files = [str(row.path) for row in read_manifest(_SPEECHOCEAN / f"{trial.split}.jsonl")[:_TIMED_FILES]]
    with closing(Ranks()) as ranks:

        def load(*settings: str) -> Recognizer:
            recognizer = Recognizer.load(trial.model, settings, None, ranks, "transcribe")
            recognizer.transcribe(files)  # the first call prepares the kernels
            return recognizer

        def measure_seconds(recognizer: Recognizer) -> float:
            started = time.perf_counter()
            recognizer.transcribe(files)
            return time.perf_counter() - started

        greedy = load()
        beam = load("decode.method=beam", "decode.beam=16")
        ratios = [measure_seconds(beam) / measure_seconds(greedy) for _ in range(_TIMED_TURNS)]
    yield Figure("time of a beam of 16, by greedy's", statistics.median(ratios), 1.5)


PARTS: dict[str, Callable[[Trial], Iterator[Figure]]] = {
    "hotwords": measure_hotwords,
    "lm": measure_lm,
    "speed": measure_speed,
}


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Default: {', '.join(PARTS)}.")] = None,
    split: Annotated[str, typer.Option(help="Choose settings with valid.")] = "test",
    model: str = _MODEL,
    unrelated_words: int = _UNRELATED_WORDS,
    settings: Annotated[list[str] | None, typer.Option("--set", help="Such as decode.lm_weight=1.")] = None,
) -> None:
    """Prints the figures. The exit code is 1 if any misses its limit, which is set for the default model."""
    with tempfile.TemporaryDirectory() as temporary:
        trial = Trial(model, split, settings or [], unrelated_words, Path(temporary))
        report((part, figure) for part in parts or PARTS for figure in PARTS[part](trial))


if __name__ == "__main__":
    typer.run(main)
