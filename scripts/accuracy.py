"""Train the examples, and check each against its target.

python -m scripts.accuracy [EXAMPLE]...
"""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from accel_asr.run_dir.layout import RunDir
from scripts import measuring

RUNTIMES = {"hf": "transformers", "ctranslate2": "faster-whisper"}
MOST_EXPORT_GAP = 1.0  # points of WER
MOST_WEIGHT_SHARE = 0.1


@dataclass(frozen=True)
class Target:
    most: float  # percent
    metric: str = "wer"
    of_the_start: str | None = None  # the pretrained model, if `most` is a percentage of its score
    seconds: float = math.inf
    exports: bool = False
    small_weights: bool = False
    same_in_funasr: bool = False


TARGETS = {
    "fsdd": Target(3, seconds=600),
    "an4": Target(6, seconds=1500),
    "whisper-an4": Target(2, seconds=600, exports=True),
    "whisper-aishell1": Target(100 * 2 / 3, "cer", of_the_start="openai/whisper-tiny"),
    "wav2vec2-an4": Target(4, seconds=600),
    "speech-llm-fsdd": Target(10, small_weights=True),
    "speech-llm-an4": Target(30, small_weights=True),
    "funasr-paraformer": Target(15, same_in_funasr=True),
    "funasr-sensevoice": Target(15, same_in_funasr=True),
}


def checks(run: measuring.Run, target: Target) -> Iterator[tuple[str, float, float]]:
    """Each figure's name, its value and its limit."""
    (test,), most = run.events("test"), target.most
    if target.of_the_start:
        language = f"model.language={run.job['model']['language']}"
        start = measuring.evaluate(target.of_the_start, run.test_manifest, language)[target.metric]
        yield f"test {target.metric} before training", start, math.inf
        most *= start / 100
    yield f"test {target.metric}", test[target.metric], most
    yield "seconds", run.seconds, target.seconds
    for name, runtime in RUNTIMES.items() if target.exports else ():
        wer = measuring.score_export(run, name)["wer"]
        yield f"test wer in {runtime}", wer, math.inf
        yield "  its distance from ours", abs(wer - test["wer"]), MOST_EXPORT_GAP
    if target.same_in_funasr:
        yield "other transcripts in FunASR", measuring.differences_in_funasr(run), 0
    if target.small_weights:
        size = sum(
            path.stat().st_size for path in max(RunDir(run.path).checkpoints.iterdir()).glob("model*.safetensors")
        )
        assert size, "the checkpoint has no weight files"
        yield "MB of weight files", size / 1e6, math.inf
        # `parameter_bytes` may count a frozen base in half precision, which makes this stricter.
        yield "  their share of the model", size / run.events("start")[0]["parameter_bytes"], MOST_WEIGHT_SHARE


def main(
    examples: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    seed: int = 0,
    keep: Annotated[Path | None, typer.Option(help="A folder for the runs.")] = None,
) -> None:
    lines, missed = [], False
    for name in examples or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            run = measuring.train(measuring.EXAMPLES / f"{name}.toml", (keep or Path(folder)) / name, f"seed={seed}")
            for figure, value, limit in checks(run, TARGETS[name]):
                verdict = "" if limit == math.inf else f"  {'within' if value <= limit else 'MISSES'} {limit:.3g}"
                lines.append(f"{name:<18}{figure:<30}{value:>8.2f}{verdict}")
                missed |= value > limit
    print("\n".join(lines))
    raise SystemExit(missed)


if __name__ == "__main__":
    typer.run(main)
