"""Running the commands as a user would, for the scripts that measure."""

import json
import re
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_asr import scoring
from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.run_dir.layout import RunDir

EXAMPLES = Path(__file__).parent.parent / "examples"


@dataclass(frozen=True)
class Run:
    path: Path
    seconds: float  # from the command's start to its end

    def events(self, event: str) -> list[dict[str, Any]]:
        lines = map(json.loads, RunDir(self.path).metrics_file.read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    @property
    def job(self) -> dict[str, Any]:
        return tomllib.loads(RunDir(self.path).job_file.read_text(encoding="utf-8"))

    @property
    def test_manifest(self) -> Path:
        return Path(self.job["data"]["test"]["test"])


def command(*words: str | Path, settings: tuple[str, ...] = (), capture: bool = False) -> bytes:
    overrides = [word for setting in settings for word in ("--set", setting)]
    result = subprocess.run(
        [sys.executable, "-m", "accel_asr", *words, *overrides], stdout=subprocess.PIPE if capture else None
    )
    if result.returncode:
        raise SystemExit(result.returncode)
    return result.stdout


def train(job: Path, run: Path, *settings: str) -> Run:
    if run.exists():
        raise SystemExit(f"{run} exists, and a run that is continued cannot be timed.")
    started = time.monotonic()
    command("train", job, settings=(f"output_dir={run}", *settings))
    return Run(run, time.monotonic() - started)


def evaluate(model: str | Path, manifest: Path, *settings: str) -> dict[str, Any]:
    return json.loads(command("evaluate", model, manifest, "--json", settings=settings, capture=True))


def _recogniser(folder: Path, format_name: str, language: str) -> Any:
    """A Whisper in another runtime, with that runtime's own defaults for all but the language."""
    if format_name == "hf":
        import transformers

        recognise: Any = transformers.pipeline("automatic-speech-recognition", model=str(folder))
        return lambda wave: recognise(wave)["text"]
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder))
    return lambda wave: "".join(part.text for part in model.transcribe(wave, language)[0])


def score_export(run: Run, format_name: str, manifest: Path | None = None) -> dict[str, Any]:
    folder = run.path / f"export-{format_name}"
    command("export", run.path, "--format", format_name, "-o", folder)
    recognise = _recogniser(folder, format_name, run.job["model"]["language"])
    pairs = [
        (one.target, recognise(audio_io.load(one, 16_000))) for one in read_manifest(manifest or run.test_manifest)
    ]
    return scoring.error_rates(pairs, run.job["decode"]["normalize"])


def differences_in_funasr(run: Run) -> int:
    """How many test files FunASR, given the export, transcribes otherwise than `transcribe` does."""
    import funasr

    folder, files = run.path / "export-funasr", [str(one.path) for one in read_manifest(run.test_manifest)]
    command("export", run.path, "--format", "funasr", "-o", folder)
    ours = command("transcribe", run.path, *files, capture=True).decode().splitlines()
    model = funasr.AutoModel(model=str(folder), disable_update=True, disable_pbar=True, log_level="ERROR")
    theirs = (re.sub(r"<\|.*?\|>", "", "".join(one["text"] for one in model.generate(file))) for file in files)
    return sum(one != other.strip() for one, other in zip(ours, theirs, strict=True))
