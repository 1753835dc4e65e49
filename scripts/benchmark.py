"""Our training speed beside that of FunASR and of transformers' Trainer, from the audio files to the optimizer's step.

python -m scripts.benchmark [CASE]... [--json] [--set KEY=VALUE]...
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from accel_asr.cli.exiting import output_kept_clean
from accel_asr.engine import memory
from accel_asr.engine.devices import fastest_precision
from scripts.bench import material
from scripts.bench.meter import Setup

Figures = dict[str, Any]

_GIGABYTES_AT_REST = {"base": 1.5, "small": 4.5}  # of each model, with its gradients and its optimizer


@dataclass(frozen=True)
class Case:
    model: str
    batch: int  # padded seconds for the Conformer, and clips for Whisper
    clips: int
    target: float
    window: str = ""
    compile: str = "auto"
    gigabytes: float = 0.0  # of GPU memory that either side may take at this batch; an estimate, with room to spare

    def within(self, gigabytes: float) -> "Case":
        """On a smaller GPU, both sides get a smaller batch."""
        case, at_rest = self, _GIGABYTES_AT_REST[self.model] if self.gigabytes else 0.0
        while case.gigabytes > gigabytes and case.batch > 1:
            case = replace(case, batch=case.batch // 2, gigabytes=(case.gigabytes + at_rest) / 2)
        return case


ON_A_CPU = {
    "conformer": Case("base", 45, 120, 1.3),
    "whisper": Case("tiny", 8, 64, 1.0, "full"),
    "whisper-trimmed": Case("tiny", 8, 64, 6.0, "trimmed"),
}
_GPU_DEFAULTS = {  # 20,000 clips are 25 hours
    "conformer": Case("base", 250, 20_000, 3.0, gigabytes=8),
    "conformer-large-batch": Case("base", 1000, 20_000, 2.0, gigabytes=22),
    "whisper": Case("small", 32, 3200, 1.3, "full", gigabytes=40),
    "whisper-trimmed": Case("small", 32, 3200, 3.0, "trimmed", gigabytes=40),
}
ON_A_GPU = {
    **_GPU_DEFAULTS,
    **{f"{name}-compiled": replace(case, compile="true") for name, case in _GPU_DEFAULTS.items()},
    "conformer-graphs": replace(_GPU_DEFAULTS["conformer"], compile="graphs"),
}


def run_side(module: str, setup: Setup) -> Figures:
    with tempfile.TemporaryDirectory(dir=setup.folder) as folder:
        result, root = Path(folder, "result.json"), str(Path(__file__).parent.parent)
        paths = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        # A cache of its own, so that the time to compile is that of a first run.
        environment = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/compiled"}
        done = subprocess.run(
            [sys.executable, "-m", f"scripts.bench.{module}", json.dumps(asdict(setup)), result],
            cwd=folder,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if not result.exists():
            raise SystemExit(f"{done.stdout.decode(errors='replace')[-5000:]}\n{module} ended before its second epoch.")
        return json.loads(result.read_text())


class Bench:
    """Corpora, models and the peers' figures are made once, for all cases that share them."""

    def __init__(self, folder: Path, precision: str, settings: list[str]) -> None:
        self.folder, self.precision, self.settings = folder, precision, settings
        self._peers: dict[Case, Figures] = {}

    def setup(self, case: Case) -> Setup:
        corpus, model = self.folder / f"{case.clips}-clips", self.folder / f"whisper-{case.model}"
        if not corpus.exists():
            material.write_corpus(corpus, case.clips)
        if case.window and not model.exists():
            material.write_whisper(model, case.model)
        settings = [f"train.compile={case.compile}", *self.settings]
        return Setup(
            str(corpus), str(model) if case.window else case.model, case.batch, self.precision, case.window, settings
        )

    def measure(self, name: str, case: Case) -> Figures:
        setup, alike = self.setup(case), replace(case, window="", target=0, compile="")
        ours = run_side("ours", setup)
        if alike not in self._peers:
            self._peers[alike] = run_side("trainer_peer" if case.window else "funasr_peer", setup)
        peer = self._peers[alike]
        return {
            "case": name,
            "ours": ours["speed"],
            "peer": peer["speed"],
            "ratio": ours["speed"] / peer["speed"],
            "target": case.target,
            "peer_name": "Seq2SeqTrainer" if case.window else "FunASR",
            "less_work_by_design": case.window == "trimmed",
            "precision": self.precision,
            "batch": case.batch,
            **{figure: value for figure, value in ours.items() if figure != "speed"},
            **{f"peer_{figure}": value for figure, value in peer.items() if figure != "speed"},
        }


def in_words(row: Figures) -> str:
    both = {
        "batch": f"{row['batch']} {'clips' if row['peer_name'] == 'Seq2SeqTrainer' else 'padded seconds'}",
        "audio seconds a second": f"{row['ours']:.1f} | {row['peer']:.1f}",
        "parameters": f"{row['parameters']:,} | {row['peer_parameters']:,}",
        "seconds to the first step": f"{row['startup_seconds']:.0f} | {row['peer_startup_seconds']:.0f}",
        "padding": f"{row['padding']:.1%} | {row['peer_padding']:.1%}",
        "peak memory, GB": f"{row['peak_bytes'] / 1e9:.1f} | {row['peer_peak_bytes'] / 1e9:.1f}",
        "seconds to compile": f"{row['compile_seconds']:.0f}" if row["compile"] else "not compiled",
        "data wait": f"{row['data_wait']:.1%}",
        "share of peak FLOPs": f"{row['flops_share']:.0%}",
    }
    verdict = f"{'meets' if row['ratio'] >= row['target'] else 'MISSES'} {row['target']:g}x"
    label = ", with less work by design" if row["less_work_by_design"] else ""
    head = f"{row['case']}, {row['precision']}: {row['ratio']:.2f}x {row['peer_name']}{label}; {verdict}"
    return "\n".join([head, *(f"  {name:<28}{text}" for name, text in both.items())])


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="CASE", help="Default: all for this device.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of the cases' figures.")] = False,
    settings: Annotated[list[str] | None, typer.Option("--set", help="More keys for our job.")] = None,
    precision: Annotated[str | None, typer.Option(help="Default: what a job takes on this device.")] = None,
    clips: Annotated[int | None, typer.Option(min=1, help="The corpus's size, in place of each case's own.")] = None,
) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    cases, precision = ON_A_GPU if on_gpu else ON_A_CPU, precision or fastest_precision(device)
    if unknown := set(names or ()) - cases.keys():
        raise SystemExit(f"This device has no case {min(unknown)}. It has {', '.join(cases)}.")
    fitted = {name: cases[name].within(memory.total(device) / 1e9) for name in names or cases}
    chosen = {name: replace(case, clips=clips or case.clips) for name, case in fitted.items()}
    if not all(case.window for case in chosen.values()):
        if precision != "fp32" and not on_gpu:
            raise SystemExit("FunASR has no mixed precision on a CPU, so the Conformer compares in fp32 only.")
        if not importlib.util.find_spec("funasr"):
            raise SystemExit('FunASR is not installed. In the accel-asr folder, run: pip install ".[bench]"')
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), precision, settings or [])
        for name, case in chosen.items():
            with output_kept_clean():
                rows.append(bench.measure(name, case))
            print(in_words(rows[-1]), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        raise SystemExit(any(row["ratio"] < row["target"] for row in rows))


if __name__ == "__main__":
    typer.run(main)
