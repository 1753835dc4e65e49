"""Measures `align` on recordings that are joined from LibriSpeech's sentences.

    python -m scripts.raw_data.align [MODEL]... [--tuning] [--precision P] [--no-long]

The true time of each word comes from wav2vec2's forced alignment of its own clip. A segment is right if its text is
exactly the words whose middles lie inside it.
"""

import itertools
import multiprocessing
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rapidfuzz.distance import LCSseq

from accel_asr.data.index.corpus import Corpus
from accel_asr.data.utterance import Utterance
from accel_asr.inference.batch_decoding import Task
from accel_asr.inference.recognizer import Recognizer, decoding_ranks
from accel_asr.models.transcript import Word
from scripts import measuring
from scripts.raw_data import material

_SECONDS = 600
_LONG_SECONDS = 7200
_GAP_SECONDS = (0.0, 1.0)
_MISSING_SHARE = 0.1
_MAX_EXTRA_BYTES = 2e9


def time_words(clips: Sequence[Utterance]) -> dict[str, Sequence[Word]]:
    """Returns the words of each clip, by its key."""
    corpus = Corpus.measured(clips)
    with closing(decoding_ranks([])) as ranks:
        recognizer = Recognizer.load(material.WAV2VEC2, [], None, ranks, "audit")
        result = recognizer.run(corpus, Task.ALIGN, recognizer.progress("Timing", float(corpus.seconds.sum())))
    return {clip.key: transcript.words for clip, transcript in zip(clips, result.transcripts, strict=True)}


def run_align(
    model: material.Model, folder: Path, spoken: Sequence[Utterance], written: Sequence[Utterance]
) -> tuple[list[material.Sentence], Path, measuring.Usage]:
    """Makes a recording and its text, and aligns them. Returns the true sentences, the manifest and what it cost."""
    sentences = material.join_clips(folder / "raw/book.flac", spoken, _GAP_SECONDS)
    (folder / "raw/book.txt").write_text(" ".join(clip.target for clip in written))
    manifest = folder / "aligned.jsonl"
    return (
        sentences,
        manifest,
        measuring.run_measured("align", *model.arguments, folder / "raw", "-o", manifest),
    )


def score(
    manifest: Path, sentences: Sequence[material.Sentence], words: Mapping[str, Sequence[Word]], matched_words: int
) -> dict[str, float]:
    """`matched_words` is the number of words that are both in the text and in the audio."""
    timed = [
        (start + (word.start + word.end) / 2, word.word) for clip, start, _ in sentences for word in words[clip.key]
    ]
    rows = material.read_rows(manifest)
    kept_words = 0
    right_words = 0
    right_segments = 0
    for row in rows:
        spoken = [word for time, word in timed if row["offset"] <= time <= row["offset"] + row["duration"]]
        target = row["target"].split()
        kept_words += len(target)
        right_words += LCSseq.similarity(target, spoken)
        right_segments += target == spoken
    return {
        "segments": len(rows),
        "kept_words": kept_words / matched_words,
        "words_in_right_segment": right_words / kept_words,
        "right_segments": right_segments / len(rows),
    }


def count_words(clips: Sequence[Utterance]) -> int:
    return sum(len(clip.target.split()) for clip in clips)


def measure_short(
    model: material.Model, folder: Path, clips: Sequence[Utterance], words: Mapping[str, Sequence[Word]]
) -> bool:
    sentences, manifest, _ = run_align(model, folder / "whole", clips, clips)
    scores = score(manifest, sentences, words, count_words(clips))
    has_passed = material.report(f"{model.name} whole", scores, {"kept_words": 0.95, "words_in_right_segment": 0.98})

    count = round(_MISSING_SHARE * len(clips))
    shuffled = [clips[row] for row in np.random.default_rng(0).permutation(len(clips))]
    spoken = [clip for clip in clips if clip not in shuffled[:count]]
    written = [clip for clip in clips if clip not in shuffled[count : 2 * count]]
    sentences, manifest, _ = run_align(model, folder / "damaged", spoken, written)
    scores = score(manifest, sentences, words, count_words(shuffled[2 * count :]))
    return material.report(f"{model.name} with missing sentences", scores, {"right_segments": 0.95}) and has_passed


def measure_long(model: material.Model, folder: Path) -> bool:
    """Aligns two hours, which repeat the corpus. The model's own memory is that of transcribing one short clip."""
    corpus = [*material.read_split("librispeech", "test"), *material.read_split("librispeech", "train")]
    clips = material.take_seconds(itertools.cycle(corpus), _LONG_SECONDS)
    _, manifest, usage = run_align(model, folder / "long", clips, clips)
    shortest = min(corpus, key=lambda clip: clip.duration or 0.0)
    model_bytes = measuring.run_measured("transcribe", *model.arguments, shortest.path).peak_bytes
    scores = {
        "kept_words": sum(len(row["target"].split()) for row in material.read_rows(manifest)) / count_words(clips),
        "seconds": usage.seconds,
        "peak_bytes": usage.peak_bytes,
        "model_bytes": model_bytes,
        "spare_bytes": _MAX_EXTRA_BYTES - (usage.peak_bytes - model_bytes),
    }
    return material.report(f"{model.name} two hours", scores, {"kept_words": 0.95, "spare_bytes": 0})


def main(
    models: material.Models = None,
    tuning: material.Tuning = False,
    precision: material.Precision = "auto",
    long: Annotated[bool, typer.Option(help="Align two hours too, and measure the memory.")] = True,
) -> None:
    """Prints each model's scores. The exit code is 1 if any misses its target."""
    clips = material.take_seconds(material.read_split("librispeech", "train" if tuning else "test"), _SECONDS)
    # On Linux a command's peak memory is at least its parent's, so this process must not load a model.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        words = pool.submit(time_words, clips).result()
    has_passed = True
    for name in models or [material.WAV2VEC2]:
        model = material.Model(name, precision)
        with tempfile.TemporaryDirectory() as folder:
            has_passed &= measure_short(model, Path(folder), clips, words)
            if long:
                has_passed &= measure_long(model, Path(folder))
    if not has_passed:
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
