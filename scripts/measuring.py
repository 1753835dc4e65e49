"""Runs accel-asr's commands in new processes, as a user would, for the scripts that measure accuracy and speed."""

import json
import os
import re
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from accel_asr import scoring
from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.run_dir.layout import RunDir

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
SHARED_DATA = ROOT.parent / "shared" / "data"  # the speech and noise corpora, which are not part of the repository
WHISPER_SAMPLE_RATE = 16_000
NO_BLEND = "checkpoint.base_weight=0"  # for a comparison of what training does, which a blend would dilute
ONE_RATE = "optim.lr_scale.decoder=1"  # undoes the slower decoder of `init`'s job for Whisper


class Usage(NamedTuple):
    """What a command has cost."""

    seconds: float
    peak_bytes: int  # its most resident memory


@dataclass(frozen=True)
class Run:
    """A finished training run."""

    path: Path
    seconds: float  # from the start of the `train` command to its end
    peak_bytes: int  # the most resident memory of that command

    def events(self, event: str) -> list[dict[str, Any]]:
        """Returns the lines of the run's metrics that are of this kind, such as "valid" or "test"."""
        lines = [json.loads(line) for line in RunDir(self.path).metrics_file.read_text().splitlines()]
        return [line for line in lines if line["event"] == event]

    @property
    def job(self) -> dict[str, Any]:
        """The job as the run has stored it, with every key filled in."""
        return tomllib.loads(RunDir(self.path).job_file.read_text(encoding="utf-8"))

    @property
    def test_manifest(self) -> Path:
        return Path(self.job["data"]["test"]["test"])  # a job's only test set is named "test"


def set_options(settings: Iterable[str]) -> list[str]:
    """Returns the command-line words that apply these `KEY=VALUE` settings to a job."""
    return [word for setting in settings for word in ("--set", setting)]


def run_command(*words: str | Path, capture: bool = False) -> bytes:
    """Runs an accel-asr command, and exits with its code if it fails. With `capture`, returns what it printed."""
    result = subprocess.run([sys.executable, "-m", "accel_asr", *words], stdout=subprocess.PIPE if capture else None)
    if result.returncode:
        raise SystemExit(result.returncode)
    return result.stdout


def run_measured(*words: str | Path) -> Usage:
    """Runs an accel-asr command, and exits with its code if it fails."""
    started = time.monotonic()
    command = [sys.executable, "-m", "accel_asr", *map(str, words)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise SystemExit(os.waitstatus_to_exitcode(status))
    return Usage(time.monotonic() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def train(job: Path, run: Path, *settings: str) -> Run:
    """Trains the job in the new folder `run`, and times it."""
    if run.exists():
        raise SystemExit(f"{run} exists, and a run that is continued cannot be timed.")
    return Run(run, *run_measured("train", job, *set_options([f"output_dir={run}", *settings])))


def evaluate(model: str | Path, manifest: Path, *settings: str) -> dict[str, Any]:
    """Returns the scores that `accel-asr evaluate --json` prints."""
    return json.loads(run_command("evaluate", model, manifest, "--json", *set_options(settings), capture=True))


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def split_into_words(text: str) -> list[str]:
    """Returns the words of a text, without case and punctuation."""
    return scoring.normalize(text, "basic").split()


def load_in_faster_whisper(folder: Path) -> Any:
    """Returns faster-whisper's model for a CTranslate2 export. Its fallback to sampling is seeded, and so repeats."""
    import ctranslate2
    from faster_whisper import WhisperModel

    ctranslate2.set_random_seed(0)
    return WhisperModel(str(folder))


def _load_export(folder: Path, format_name: str, language: str | None) -> Callable[[audio_io.Wave], str]:
    """Returns a function that transcribes audio with an export, in transformers or in faster-whisper.

    The runtime keeps all its own defaults, but for the language.
    """
    if format_name == "hf":
        import transformers

        pipeline: Any = transformers.pipeline("automatic-speech-recognition", model=str(folder))
        return lambda wave: pipeline(wave)["text"]
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder))

    def transcribe(wave: audio_io.Wave) -> str:
        segments, _info = model.transcribe(wave, language)
        return "".join(segment.text for segment in segments)

    return transcribe


def score_export(run: Run, format_name: str) -> dict[str, Any]:
    """Exports a run as "hf" or "ctranslate2", and returns the export's error rates on the run's test set."""
    folder = run.path / f"export-{format_name}"
    run_command("export", run.path, "--format", format_name, "-o", folder)
    transcribe = _load_export(folder, format_name, run.job["model"].get("language"))
    pairs = []
    for utterance in read_manifest(run.test_manifest):
        hypothesis = transcribe(audio_io.load(utterance, WHISPER_SAMPLE_RATE))
        pairs.append((utterance.target, hypothesis))
    return scoring.error_rates(pairs, run.job["decode"]["normalize"])


def count_differences_in_funasr(run: Run) -> int:
    """Exports a run to FunASR, and returns for how many test files FunASR's transcript differs from ours."""
    import funasr

    folder = run.path / "export-funasr"
    files = [str(utterance.path) for utterance in read_manifest(run.test_manifest)]
    run_command("export", run.path, "--format", "funasr", "-o", folder)
    our_transcripts = run_command("transcribe", run.path, *files, capture=True).decode().splitlines()
    model = funasr.AutoModel(model=str(folder), disable_update=True, disable_pbar=True, log_level="ERROR")
    differences = 0
    for file, our_transcript in zip(files, our_transcripts, strict=True):
        tagged = "".join(result["text"] for result in model.generate(file))
        funasr_transcript = re.sub(r"<\|.*?\|>", "", tagged).strip()  # SenseVoice adds tags such as <|en|>
        if funasr_transcript != our_transcript:
            differences += 1
    return differences
