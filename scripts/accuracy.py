"""Trains the jobs in examples/, and checks each one's error rate and training time against its target.

python -m scripts.accuracy [EXAMPLE]...
"""

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from accel_asr.run_dir.layout import RunDir
from scripts import measuring
from scripts.random_parakeet import Kind, save_random_parakeet

_RUNTIMES = {"hf": "transformers", "ctranslate2": "faster-whisper"}  # by the export format that each loads
_MAX_WEIGHT_SHARE = 0.1  # of the whole model, for a checkpoint that should hold only the trained parts


@dataclass(frozen=True)
class Target:
    """What one example must achieve."""

    max_percent: float  # the highest test error rate; with `is_relative`, a percentage of the pretrained model's
    metric: str = "wer"
    is_relative: bool = False
    max_seconds: float = math.inf  # for the whole `train` command
    max_gb: float = math.inf  # of that command's resident memory
    exports: tuple[str, ...] = ()  # the formats that are scored in their own runtimes
    max_export_gap: float = 0.0  # between such an export's WER and ours, in percentage points
    random_parakeet: Kind | None = None  # the job is transducer-fsdd.toml, with a random model of this kind
    check_checkpoint_size: bool = False  # it must leave out the frozen parts
    check_funasr_export: bool = False  # it must give the same transcripts in FunASR


@dataclass(frozen=True)
class Figure:
    """One measurement of a run. A figure with no limit is only shown."""

    name: str
    value: float
    limit: float = math.inf

    def format_verdict(self) -> str:
        if self.limit == math.inf:
            return ""
        verdict = "within" if self.value <= self.limit else "MISSES"
        return f"  {verdict} {self.limit:.3g}"


def report(figures: Iterable[tuple[str, Figure]]) -> None:
    """Prints each figure as it comes, after the name of what was measured. Exits with 1 if any misses its limit."""
    has_missed = False
    for subject, figure in figures:
        print(f"{subject:<14}{figure.name:<38}{figure.value:>9.2f}{figure.format_verdict()}", flush=True)
        has_missed |= figure.value > figure.limit
    if has_missed:
        raise SystemExit(1)


TARGETS = {
    "fsdd": Target(3, max_seconds=600),
    "an4": Target(4.5, max_seconds=1500),
    "whisper-an4": Target(2, max_seconds=600, exports=("hf", "ctranslate2"), max_export_gap=1.0),
    "whisper-aishell1": Target(100 * 2 / 3, "cer", is_relative=True),
    "granite-speechocean": Target(75, is_relative=True, max_seconds=5400),
    "parakeet-speechocean": Target(75, is_relative=True, max_seconds=5400, max_gb=16, exports=("hf",)),
    "tdt-fsdd": Target(3, random_parakeet="tdt"),
    "rnnt-fsdd": Target(3, random_parakeet="rnnt"),
    "wav2vec2-an4": Target(4, max_seconds=600),
    "speech-llm-fsdd": Target(10, check_checkpoint_size=True),
    "speech-llm-an4": Target(30, check_checkpoint_size=True),
    "funasr-paraformer": Target(15, check_funasr_export=True),
    "funasr-sensevoice": Target(15, check_funasr_export=True),
}


def measure(run: measuring.Run, target: Target) -> Iterator[Figure]:
    """Yields every figure of the run that the target asks for."""
    (test,) = run.events("test")
    max_error_rate = target.max_percent
    if target.is_relative:
        (base,) = run.events("base")  # the pretrained model's score on the same set, with the same normaliser
        error_rate_before = base[target.metric]
        yield Figure(f"test {target.metric} before training", error_rate_before)
        max_error_rate *= error_rate_before / 100
    yield Figure(f"test {target.metric}", test[target.metric], max_error_rate)
    yield Figure("seconds", run.seconds, target.max_seconds)
    yield Figure("GB of memory", run.peak_bytes / 1e9, target.max_gb)
    for format_name in target.exports:
        wer = measuring.score_export(run, format_name)["wer"]
        yield Figure(f"test wer in {_RUNTIMES[format_name]}", wer)
        yield Figure("  its distance from ours", round(abs(wer - test["wer"]), 3), target.max_export_gap)
    if target.check_funasr_export:
        yield Figure("other transcripts in FunASR", measuring.count_differences_in_funasr(run), limit=0)
    if target.check_checkpoint_size:
        yield from _measure_checkpoint_size(run)


def _measure_checkpoint_size(run: measuring.Run) -> Iterator[Figure]:
    newest_checkpoint = max(RunDir(run.path).checkpoints.iterdir())
    weight_bytes = sum(path.stat().st_size for path in newest_checkpoint.glob("model*.safetensors"))
    assert weight_bytes, "the checkpoint has no weight files"
    yield Figure("MB of weight files", weight_bytes / 1e6)
    # `parameter_bytes` may count the frozen weights in half precision, which only makes this check stricter.
    model_bytes = run.events("start")[0]["parameter_bytes"]
    yield Figure("  their share of the model", weight_bytes / model_bytes, _MAX_WEIGHT_SHARE)


def _train(name: str, folder: Path, seed: int) -> measuring.Run:
    kind = TARGETS[name].random_parakeet
    if kind is None:
        return measuring.train(measuring.EXAMPLES / f"{name}.toml", folder / name, f"seed={seed}")
    model = folder.absolute() / f"random-{kind}"
    save_random_parakeet(model, kind)
    job = measuring.EXAMPLES / "transducer-fsdd.toml"
    return measuring.train(job, folder / name, f"seed={seed}", f"model.pretrained={model}")


def main(
    examples: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    seed: int = 0,
    keep: Annotated[Path | None, typer.Option(help="A folder for the runs.")] = None,
) -> None:
    """Trains the examples and prints their figures. The exit code is 1 if any figure misses its limit."""
    lines = []
    has_missed = False
    for name in examples or TARGETS:
        with tempfile.TemporaryDirectory() as temporary:
            folder = keep or Path(temporary)
            run = _train(name, folder, seed)
            for figure in measure(run, TARGETS[name]):
                lines.append(f"{name:<22}{figure.name:<30}{figure.value:>8.2f}{figure.format_verdict()}")
                if figure.value > figure.limit:
                    has_missed = True
    print("\n".join(lines))
    if has_missed:
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
