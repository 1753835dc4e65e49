"""Compares our training speed with that of a peer: FunASR for the Conformer, and transformers' Trainer for Whisper.

    python -m scripts.benchmark [CASE]... [--json] [--set KEY=VALUE]...

The speed covers everything from reading the audio files to the optimizer step. docs/results.md describes the method.
"""

import importlib.util
import json
import statistics
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from accel_asr.cli.streams import stdout_to_stderr
from accel_asr.engine import memory
from accel_asr.engine.devices import fastest_precision
from scripts.bench import material
from scripts.bench.meter import Setup
from scripts.bench.turns import Figures, Measured, measure_in_turns

_GIGABYTE = 1e9
_STATE_GIGABYTES = {"base": 1.5, "small": 4.5}  # by model size: its weights, gradients and optimizer state


@dataclass(frozen=True)
class Case:
    """One comparison. It trains Whisper if `whisper_window` is set, and otherwise the Conformer."""

    size: str  # of the model
    batch: int  # padded seconds for the Conformer, and clips for Whisper
    clips: int  # in the corpus
    target: float  # how many times as fast as the peer we aim to be
    whisper_window: str = ""  # our job's `model.window`
    compile: str = "auto"  # our job's `train.compile`
    turns: int = 11  # of each trainer
    turn_seconds: float = 8.0  # a turn ends with the first step that ends after this long
    gigabytes: float = 0.0  # a generous estimate of the GPU memory that either trainer needs at this batch size

    def shrink_to_fit(self, gpu_gigabytes: float) -> "Case":
        """Returns this case with its batch halved until it fits a GPU of that size. Both trainers get that batch."""
        case = self
        while case.gigabytes > gpu_gigabytes and case.batch > 1:
            # Only the activations shrink with the batch.
            gigabytes = (case.gigabytes + _STATE_GIGABYTES[case.size]) / 2
            case = replace(case, batch=case.batch // 2, gigabytes=gigabytes)
        return case


CPU_CASES = {
    "conformer": Case("base", batch=45, clips=120, target=2.0),
    "whisper": Case("tiny", batch=8, clips=64, target=1.0, whisper_window="full"),
    "whisper-trimmed": Case("tiny", batch=8, clips=64, target=8.0, whisper_window="trimmed"),
}
_GPU_DEFAULTS = {  # 20,000 clips are 25 hours
    "conformer": Case("base", batch=250, clips=20_000, target=3.0, gigabytes=8),
    "conformer-large-batch": Case("base", batch=1000, clips=20_000, target=2.0, gigabytes=22),
    "whisper": Case("small", batch=32, clips=3200, target=1.3, whisper_window="full", gigabytes=40),
    "whisper-trimmed": Case("small", batch=32, clips=3200, target=3.0, whisper_window="trimmed", gigabytes=40),
}
GPU_CASES = {
    **_GPU_DEFAULTS,
    **{f"{name}-compiled": replace(case, compile="true") for name, case in _GPU_DEFAULTS.items()},
    "conformer-graphs": replace(_GPU_DEFAULTS["conformer"], compile="graphs"),
}


class Benchmark:
    """Measures cases. A corpus or a model is made only once, for all the cases that share it."""

    def __init__(self, folder: Path, device: torch.device, precision: str, settings: list[str]) -> None:
        """`settings` holds further `KEY=VALUE` overrides for our job."""
        self._folder = folder
        self._device = device
        self._precision = precision
        self._settings = settings
        self._peers: dict[Case, Measured] = {}

    def _set_up(self, case: Case) -> Setup:
        """Writes the case's corpus and its Whisper if they do not exist yet, and returns what the trainers need."""
        corpus_folder = self._folder / f"{case.clips}-clips"
        if not corpus_folder.exists():
            material.write_corpus(corpus_folder, case.clips)
        model = case.size
        if case.whisper_window:
            model_folder = self._folder / f"whisper-{case.size}"
            if not model_folder.exists():
                material.write_whisper(model_folder, case.size)
            model = str(model_folder)
        settings = [f"train.compile={case.compile}", *self._settings]
        return Setup(str(corpus_folder), model, case.batch, self._precision, case.whisper_window, settings)

    def _measure_both(self, case: Case) -> list[Measured]:
        """Returns what our trainer and the peer did."""
        setup = self._set_up(case)
        peer = "trainer_peer" if case.whisper_window else "funasr_peer"
        if self._device.type == "cpu":
            return measure_in_turns(["ours", peer], setup, case.turns, case.turn_seconds)
        # A GPU may not hold both trainers, so one follows the other. Cases then share a run of their peer.
        ours = measure_in_turns(["ours"], setup, case.turns, case.turn_seconds)
        key = replace(case, whisper_window="", target=0, compile="")  # the peer does not depend on these
        if key not in self._peers:
            (self._peers[key],) = measure_in_turns([peer], setup, case.turns, case.turn_seconds)
        return [*ours, self._peers[key]]

    def measure(self, name: str, case: Case) -> Figures:
        """Runs our trainer and the peer, and returns the case's entry in the JSON output."""
        ours, peer = self._measure_both(case)
        ratios = [our_turn.speed / peer_turn.speed for our_turn, peer_turn in zip(ours.turns, peer.turns, strict=True)]
        return {
            "case": name,
            "ours": ours.speed,
            "peer": peer.speed,
            "ratio": statistics.median(ratios),
            "ratio_range": [min(ratios), max(ratios)],
            "turns": case.turns,
            "target": case.target,
            "peer_name": "Seq2SeqTrainer" if case.whisper_window else "FunASR",
            "less_work_by_design": case.whisper_window == "trimmed",  # the peer pads every clip to 30 s
            "precision": self._precision,
            "batch": case.batch,
            **ours.figures,
            **{f"peer_{figure}": value for figure, value in peer.figures.items()},
        }


def format_result(result: Figures) -> str:
    """Returns one case's result as text. Where a line has two figures, ours comes first and the peer's second."""
    batch_unit = "clips" if result["peer_name"] == "Seq2SeqTrainer" else "padded seconds"
    details = {
        "ratio in single turns": "{:.2f} to {:.2f}".format(*result["ratio_range"]),
        "batch": f"{result['batch']} {batch_unit}",
        "audio seconds a second": f"{result['ours']:.1f} | {result['peer']:.1f}",
        "parameters": f"{result['parameters']:,} | {result['peer_parameters']:,}",
        "seconds to the first step": f"{result['startup_seconds']:.0f} | {result['peer_startup_seconds']:.0f}",
        "padding": f"{result['padding']:.1%} | {result['peer_padding']:.1%}",
        "peak memory, GB": f"{result['peak_bytes'] / _GIGABYTE:.1f} | {result['peer_peak_bytes'] / _GIGABYTE:.1f}",
        "seconds to compile": f"{result['compile_seconds']:.0f}" if result["compile"] else "not compiled",
        "data wait": f"{result['data_wait']:.1%}",
        "share of peak FLOPs": f"{result['flops_share']:.0%}",
    }
    comparison = f"{result['ratio']:.2f}x {result['peer_name']}"
    if result["less_work_by_design"]:
        comparison += ", with less work by design"
    verdict = "meets" if result["ratio"] >= result["target"] else "MISSES"
    heading = f"{result['case']}, {result['precision']}: {comparison}; {verdict} {result['target']:g}x"
    return "\n".join([heading, *(f"  {label:<28}{text}" for label, text in details.items())])


def choose_cases(names: list[str] | None, device: torch.device, clips: int | None) -> dict[str, Case]:
    """Returns the named cases, or all for this device, fitted to its memory. `clips` overrides each corpus's size."""
    available = GPU_CASES if device.type == "cuda" else CPU_CASES
    unknown = set(names or ()) - available.keys()
    if unknown:
        raise SystemExit(f"This device has no case {min(unknown)}. It has {', '.join(available)}.")
    cases = {}
    for name in names or available:
        case = available[name].shrink_to_fit(memory.total_bytes(device) / _GIGABYTE)
        cases[name] = replace(case, clips=clips or case.clips)
    return cases


def require_funasr_if_needed(cases: Iterable[Case], device: torch.device, precision: str) -> None:
    """Exits before anything is measured if a Conformer case could not run its peer."""
    if all(case.whisper_window for case in cases):
        return
    if precision != "fp32" and device.type != "cuda":
        raise SystemExit("FunASR has no mixed precision on a CPU, so the Conformer compares in fp32 only.")
    if not importlib.util.find_spec("funasr"):
        raise SystemExit('FunASR is not installed. In the accel-asr folder, run: pip install ".[bench]"')


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="CASE", help="Default: all for this device.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of the cases' figures.")] = False,
    settings: Annotated[list[str] | None, typer.Option("--set", help="More keys for our job.")] = None,
    precision: Annotated[str | None, typer.Option(help="Default: fp32 on a CPU, and a GPU's fastest.")] = None,
    clips: Annotated[int | None, typer.Option(min=1, help="The corpus's size, in place of each case's own.")] = None,
) -> None:
    """Measures the cases. Without --json, the exit code is 1 if any of them misses its target."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = precision or fastest_precision(device)
    cases = choose_cases(names, device, clips)
    require_funasr_if_needed(cases.values(), device, precision)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), device, precision, settings or [])
        for name, case in cases.items():
            with stdout_to_stderr():
                result = benchmark.measure(name, case)
            results.append(result)
            print(format_result(result), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps(results, indent=1))
    elif any(result["ratio"] < result["target"] for result in results):
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
