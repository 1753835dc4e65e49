"""Exports published models for sherpa-onnx, in fp32 and in int8, and scores them there on LibriSpeech's test set.

python -m scripts.real_models.deploy [MODEL]...

A MODEL is one of the short names, or any model or run that `export` takes.
"""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from accel_asr import scoring
from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.models.deployment.int8 import quantize_graphs
from accel_asr.models.deployment.sherpa import ALIGNING_CODE
from scripts import measuring
from scripts.accuracy import Figure, report

# Maps a short name to the hub id and its settings.
MODELS = {
    "parakeet-tdt": ("nvidia/parakeet-tdt-0.6b-v3", []),
    "parakeet": ("nvidia/parakeet-ctc-0.6b", []),
    "whisper-tiny": ("openai/whisper-tiny", ["model.language=en"]),
}
_TEST_SET = measuring.SHARED_DATA / "librispeech" / "test.jsonl"
_SAMPLE_RATE = 16_000
_MIN_SAME_PERCENT = 98
_MAX_RUNTIME_GAP = 0.3  # in points of WER, where fewer transcripts are the same
_MAX_INT8_GAP = 0.5
_MAX_INT8_PERCENT = 35  # of the size in fp32


def transcribe_by_the_card(folder: Path, manifest: Path, left_out_line: str = "") -> list[str]:
    """Runs the Python of an export's card on each utterance. A blank line parts its loading from its decoding."""
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    loading, _, decoding = code.replace(left_out_line, "").rpartition("\n\n")
    variables: dict[str, Any] = {"folder": str(folder)}
    exec(loading, variables)
    texts = []
    for utterance in read_manifest(manifest):
        variables["wave"] = audio_io.load(utterance, _SAMPLE_RATE)
        exec(decoding, variables)
        texts.append(" ".join(variables["text"].split()))
    return texts


def measure(model: str, settings: Sequence[str], manifest: Path, folder: Path) -> Iterator[Figure]:
    """Yields the figures of one model."""
    options = measuring.set_options(settings)
    hypotheses_file = folder / "hypotheses.jsonl"
    measuring.run_command("evaluate", model, manifest, "--hyp", hypotheses_file, "--set=decode.method=greedy", *options)
    rows = [json.loads(line) for line in hypotheses_file.read_bytes().splitlines()]

    def score(texts: Sequence[str]) -> float:
        pairs = zip((row["reference"] for row in rows), texts, strict=True)
        return scoring.error_rates(pairs, "basic")["wer"] or 0.0

    ours = [row["hypothesis"] for row in rows]
    yield Figure("WER here", score(ours))
    export = folder / "export"
    usage = measuring.run_measured("export", model, "--format", "sherpa-onnx", "-o", export, *options)
    yield Figure("seconds to export", usage.seconds)
    yield Figure("GB to export", usage.peak_bytes / 1e9)
    fp32_texts = transcribe_by_the_card(export, manifest)
    fp32_bytes = measuring.folder_bytes(export)
    yield Figure("WER in sherpa-onnx", score(fp32_texts))
    same_percent = 100 * sum(map(str.__eq__, fp32_texts, ours)) / len(ours)
    yield Figure("  percent with our text", same_percent)
    max_gap = math.inf if same_percent >= _MIN_SAME_PERCENT else _MAX_RUNTIME_GAP
    yield Figure("  its distance from ours", abs(score(fp32_texts) - score(ours)), max_gap)
    yield Figure("  MB", fp32_bytes / 1e6)
    yield Figure("WER without the 5 ms of silence", score(transcribe_by_the_card(export, manifest, ALIGNING_CODE)))

    quantize_graphs(export)  # as --int8 does, which would trace the model again
    int8_wer = score(transcribe_by_the_card(export, manifest))
    yield Figure("WER in int8", int8_wer)
    yield Figure("  its distance from fp32", abs(int8_wer - score(fp32_texts)), _MAX_INT8_GAP)
    yield Figure("  percent of the size", 100 * measuring.folder_bytes(export) / fp32_bytes, _MAX_INT8_PERCENT)
    shutil.rmtree(export)


def main(
    models: Annotated[list[str] | None, typer.Argument(help=f"Default: {', '.join(MODELS)}.")] = None,
    manifest: Annotated[Path, typer.Option(help="The utterances to score.")] = _TEST_SET,
) -> None:
    """Prints each model's figures. The exit code is 1 if any figure misses its limit."""
    if not manifest.is_file():
        print(f"Skipped, since {manifest} is absent.")
        return

    def measure_all() -> Iterator[tuple[str, Figure]]:
        for name in models or MODELS:
            model, settings = MODELS.get(name, (name, []))
            with tempfile.TemporaryDirectory() as temporary:
                yield from ((Path(name).name, one) for one in measure(model, settings, manifest, Path(temporary)))

    report(measure_all())


if __name__ == "__main__":
    typer.run(main)
