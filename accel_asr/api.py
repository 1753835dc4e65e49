"""The Python interface. `docs/python.md` describes it."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import tomlkit

from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.errors import Stopped, UserError
from accel_asr.inference.recognizer import Recognizer, decoding_ranks
from accel_asr.job import Job
from accel_asr.job.source import JobSource, to_toml
from accel_asr.models.registry import resolve_job
from accel_asr.models.transcript import Transcript
from accel_asr.training import start as commands

Settings = Mapping[str, Any] | None


def _overrides(settings: Settings) -> list[str]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            (table := tomlkit.inline_table()).update({name: plain(one) for name, one in value.items()})
            return table
        if isinstance(value, list | tuple):
            (array := tomlkit.array()).extend(map(plain, value))
            return array
        return str(value) if isinstance(value, Path) else value

    return [f"{name}={tomlkit.item(plain(value)).as_string()}" for name, value in (settings or {}).items()]


def load_job(path: str | Path, settings: Settings = None) -> Job:
    """The checked job, with every default filled in. `settings` are as `--set`: `{"train.epochs": 60}`."""
    return resolve_job(JobSource(Path(path), _overrides(settings)))


def train(job: Job | str | Path) -> Path:
    """Train a job, or continue the run that it began, and return the run's folder."""
    source = JobSource(Path("job.toml"), text=to_toml(job)) if isinstance(job, Job) else JobSource(Path(job))
    run = resolve_job(source).output_dir
    with StopMonitor(exits=False) as stop_monitor:
        if commands.train(source, commands.StartFlags(), stop_monitor):
            raise Stopped(f"{run} was stopped and saved. Train the same job to continue it.")
    return run


@dataclass(frozen=True)
class Model:
    _recognizer: Recognizer

    def transcribe(
        self, audio: str | Path | np.ndarray, sample_rate: int | None = None, channel: int | None = None
    ) -> Transcript:
        """A file, or samples as (frames,) or (frames, channels) with their `sample_rate`."""
        if not isinstance(audio, np.ndarray):
            return self.transcribe_files([audio], channel)[0]
        has_shape = audio.ndim == 1 or (audio.ndim == 2 and 0 < audio.shape[1] <= len(audio))
        if (sample_rate or 0) <= 0 or not has_shape or audio.dtype.name not in ("float32", "float64", "int16"):
            raise UserError("Samples need their sample_rate, and must be floats or int16, as (frames, channels).")
        with tempfile.TemporaryDirectory() as folder:
            samples = audio / 32768 if audio.dtype.kind == "i" else audio
            soundfile.write(path := Path(folder, "samples.wav"), samples, sample_rate, "FLOAT")
            return self.transcribe_files([path], channel)[0]

    def transcribe_files(self, files: Sequence[str | Path], channel: int | None = None) -> list[Transcript]:
        """In batches, which is faster than one at a time."""
        if not files:
            return []
        result = self._recognizer.transcribe(list(map(str, files)), channel)
        return result.transcripts


def load_model(name: str | Path, settings: Settings = None) -> Model:
    """Whatever the commands take as MODEL. `settings` are as their `--set`."""
    overrides = _overrides(settings)
    with closing(decoding_ranks(overrides)) as ranks:
        return Model(Recognizer.load(str(name), overrides, None, ranks, with_loss=False))
