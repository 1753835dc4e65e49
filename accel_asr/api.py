"""The Python interface, which `accel_asr` exports. `docs/python.md` describes it.

A job is the settings of a training run, as a job.toml gives them.
"""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import soundfile

from accel_asr.checkpoint.lookup import find_run
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.errors import Stopped, UserError
from accel_asr.exporting.folder import export_model
from accel_asr.exporting.request import ExportRequest
from accel_asr.inference.aligning.aligner import AlignResult, align_recordings
from accel_asr.inference.auditing.auditor import AuditResult, audit_transcripts
from accel_asr.inference.labelling.labeller import LabelRequest, LabelResult, label_recordings
from accel_asr.inference.recognizer import Recognizer, decoding_ranks
from accel_asr.job import Job
from accel_asr.job.source import JobSource, to_inline_toml, to_toml
from accel_asr.models.resolution import resolve_job
from accel_asr.models.transcript import Transcript
from accel_asr.run_dir.hypotheses import claim_hypotheses_file
from accel_asr.run_dir.layout import JOB_FILE
from accel_asr.training.finish.average_best import AverageRequest, parse_base_weight, run_average_best
from accel_asr.training.resume.start_plan import StartFlags
from accel_asr.training.start import train_job
from accel_asr.utils.terminal import show, show_warning

Settings = Mapping[str, Any] | None  # keys of a job with new values, as in `{"train.epochs": 60}`
Paths = str | Path | Sequence[str | Path]  # one path, or several

_INT16_SCALE = 32768  # dividing by this brings int16 samples into the range from -1 to 1


def load_job(path: str | Path, settings: Settings = None) -> Job:
    """Returns the validated job, with every default filled in. `settings` replace its keys, as `--set` does."""
    return resolve_job(JobSource(Path(path), _to_overrides(settings)))


def train(job: Job | str | Path) -> Path:
    """Trains a job or a job file, or continues the run that it began. Returns the run's folder.

    Raises `Stopped` if a signal, the stop file or `train.max_hours` ends training early.
    """
    # The caller may have changed the job with `model_copy`, which pydantic does not validate. So a job object is
    # turned into TOML and read again. No file is opened for it: `JOB_FILE` only stands in for its path.
    source = JobSource(Path(JOB_FILE), text=to_toml(job)) if isinstance(job, Job) else JobSource(Path(job))
    validated = resolve_job(source)
    with StopMonitor(exits=False) as stop_monitor:  # so that Ctrl-C never kills the caller's process, as in a notebook
        exit_code = train_job(validated, source.user_keys, StartFlags(), stop_monitor)
    if exit_code != 0:
        raise Stopped(f"{validated.output_dir} was stopped and saved. Train the same job to continue it.")
    return validated.output_dir


def average_best(
    run: str | Path,
    count: int | None = None,
    metric: str | None = None,
    last: bool = False,
    base_weight: float | Literal["auto"] | None = None,
    output: str | Path | None = None,
    settings: Settings = None,
) -> Path:
    """Averages a run's best checkpoints, blends a fine-tune with its base, and returns the average's folder."""
    if count is not None and count < 1:
        raise UserError(f"The number of checkpoints to average must be at least 1, and not {count}.")
    target = Path(output) if output else None
    weight = parse_base_weight(base_weight)
    request = AverageRequest(Path(run), count, metric, last, target, None, _to_overrides(settings), weight)
    summary = run_average_best(request, show_warning)
    if summary:  # only the main rank gets a summary
        show(summary)
    return target or find_run(request.run).average


def evaluate(
    model: str | Path, data: str | Path, hyp: str | Path | None = None, whole: bool = False, settings: Settings = None
) -> dict[str, Any]:
    """Scores a model on a manifest, and returns the fields of `evaluate --json`. The file `hyp` gets the hypotheses."""
    hypotheses_file = claim_hypotheses_file(Path(hyp)) if hyp else None
    overrides = _to_overrides(settings)
    with closing(decoding_ranks(overrides)) as ranks:
        recognizer = Recognizer.load(str(model), overrides, None, ranks, "evaluate")
        return recognizer.evaluate(Path(data), hypotheses_file, whole)


def export(
    model: str | Path,
    output: str | Path,
    format: str | None = None,
    int8: bool = False,
    valid: str | Path | None = None,
    settings: Settings = None,
) -> Path:
    """Writes a model for another runtime into the folder `output`, and returns that folder."""
    valid_manifest = Path(valid) if valid else None
    request = ExportRequest(str(model), format, Path(output), _to_overrides(settings), None, int8, valid_manifest)
    summary = export_model(request)
    if summary:  # only the main rank gets a summary
        show(summary)
    return request.target


@dataclass(frozen=True)
class Model:
    """A model that is ready to transcribe. `load_model` returns one."""

    _recognizer: Recognizer

    def transcribe(
        self, audio: str | Path | np.ndarray, sample_rate: int | None = None, channel: int | None = None
    ) -> Transcript:
        """Transcribes a file, or samples of shape (frames,) or (frames, channels) with their `sample_rate`."""
        if not isinstance(audio, np.ndarray):
            return self.transcribe_files([audio], channel)[0]
        _check_samples(audio, sample_rate)
        samples = audio / _INT16_SCALE if audio.dtype.kind == "i" else audio
        # The samples are written to a file, so that they are mixed, resampled and cut exactly as any other audio is.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "samples.wav")
            soundfile.write(path, samples, sample_rate, "FLOAT")
            return self.transcribe_files([path], channel)[0]

    def transcribe_files(self, files: Sequence[str | Path], channel: int | None = None) -> list[Transcript]:
        """Transcribes the files in batches, which is faster than one at a time."""
        if not files:
            return []
        return self._recognizer.transcribe([str(file) for file in files], channel, with_words=True)


def load_model(name: str | Path, settings: Settings = None) -> Model:
    """Loads a checkpoint, an average of checkpoints, a run's best model, or a pretrained model.

    `settings` replace keys of the model's job, as `--set` does.
    """
    overrides = _to_overrides(settings)
    with closing(decoding_ranks(overrides)) as ranks:
        return Model(Recognizer.load(str(name), overrides, base=None, ranks=ranks, command="transcribe"))


def transcribe(
    model: str | Path, audio: Paths, words: bool = False, channel: int | None = None, settings: Settings = None
) -> list[Transcript]:
    """Returns a transcript for each audio file. With `words`, each has its word times, or `UserError` is raised."""
    overrides = _to_overrides(settings)
    with closing(decoding_ranks(overrides)) as ranks:
        recognizer = Recognizer.load(str(model), overrides, None, ranks, "transcribe", needs_words=words)
        transcripts = recognizer.transcribe([str(path) for path in _to_paths(audio)], channel, words)
    if words:
        recognizer.require_words(transcripts)
    return transcripts


def align(model: str | Path, data: Paths, output: str | Path, settings: Settings = None) -> AlignResult:
    """Cuts long recordings into utterances by their untimed transcripts, and writes the manifest `output`."""
    overrides = _to_overrides(settings)
    with closing(decoding_ranks(overrides)) as ranks:
        return align_recordings(str(model), _to_paths(data), Path(output), overrides, None, ranks)


def label(
    model: str | Path, audio: Paths, output: str | Path, min_confidence: float | None = None, settings: Settings = None
) -> LabelResult:
    """Transcribes files, folders or manifests into utterances, and writes the manifest `output`.

    Ctrl-C raises `Stopped`, and the same call then continues.
    """
    request = LabelRequest(str(model), _to_paths(audio), Path(output), min_confidence, _to_overrides(settings), None)
    with closing(decoding_ranks(request.overrides)) as ranks:
        return label_recordings(request, ranks)


def audit(model: str | Path, data: Paths, output: str | Path, settings: Settings = None) -> AuditResult:
    """Ranks the rows of manifests by how likely their transcripts are wrong, and fills the folder `output`."""
    overrides = _to_overrides(settings)
    with closing(decoding_ranks(overrides)) as ranks:
        return audit_transcripts(str(model), _to_paths(data), Path(output), overrides, None, ranks)


def _to_paths(paths: Paths) -> list[Path]:
    if not paths:
        raise UserError("No audio or data was given.")
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


def _check_samples(audio: np.ndarray, sample_rate: int | None) -> None:
    has_rate = sample_rate is not None and sample_rate > 0
    # An array with more channels than frames is most likely transposed.
    has_shape = audio.ndim == 1 or (audio.ndim == 2 and 0 < audio.shape[1] <= len(audio))
    if not (has_rate and has_shape and audio.dtype.name in ("float32", "float64", "int16")):
        raise UserError("Samples need their sample_rate, and must be floats or int16, as (frames, channels).")


def _to_overrides(settings: Settings) -> list[str]:
    """Returns the settings as values of `--set`, such as "train.epochs=60"."""
    return [f"{key}={to_inline_toml(value).as_string()}" for key, value in (settings or {}).items()]
