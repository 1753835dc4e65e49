"""A loaded model that transcribes files and scores manifests, for the commands and the Python interface."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import nn

from accel_asr.data.audio.lengths import find_lengths
from accel_asr.data.audio.quirks import WARNINGS, Quirk
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.index.rows import Rows
from accel_asr.data.utterance import DataError, Fault, Utterance
from accel_asr.engine import devices
from accel_asr.engine.decoding import DecodingPrecision
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.inference.batch_decoding import Task
from accel_asr.inference.evaluator import EvaluationResult, Evaluator
from accel_asr.inference.loading import load_model, open_model, retry_if_pruned
from accel_asr.job import DataSection, Job
from accel_asr.job.changes import replace_keys
from accel_asr.job.placeholder import device_setting
from accel_asr.job.source import parse_override
from accel_asr.job.values import absolute
from accel_asr.models.biasing.hotwords import read_hotwords
from accel_asr.models.biasing.options import HotwordSection
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.ineffective_keys import unread_key_warnings
from accel_asr.models.resolution import decode_settings
from accel_asr.models.transcript import Transcript
from accel_asr.run_dir.hypotheses import format_hypothesis_line
from accel_asr.run_dir.outputs import OutputPath
from accel_asr.scoring.breakdown import ScoredUtterance, break_down_errors
from accel_asr.scoring.hotwords import score_hotwords
from accel_asr.utils.terminal import Progress, show_warning

_MAX_CPU_BATCH_SECONDS = 240.0  # a rule of thumb; see `with_cpu_batch_limit`
_MAX_SHOWN_FAILURES = 10
# Patterns, separated by spaces, of keys that only some commands read.
_MANIFEST_KEYS = "data.audio_root data.*_column data.encoding data.allow_pipes data.cache_dir"
_CUE_KEYS = "data.subtitles data.join data.max_gap_seconds data.gap_share data.find_speech"
_UNREAD_KEYS = {
    "evaluate": "",
    "transcribe": f"decode.normalize data.max_seconds {_MANIFEST_KEYS} {_CUE_KEYS}",
    "align": "decode.normalize",
    "label": f"decode.normalize {_CUE_KEYS}",
    "audit": "decode.normalize",
}

Command = Literal["evaluate", "transcribe", "align", "label", "audit"]


def decoding_ranks(overrides: Sequence[str]) -> Ranks:
    """Forms the process group on this machine's best device, or on the one that `--set train.device` names.

    The `train.device` in the model's own job (its stored settings) is ignored: it describes the training machine.
    """
    return Ranks(device_setting(overrides))


def with_cpu_batch_limit(job: Job, ranks: Ranks, overrides: Sequence[str]) -> Job:
    """Returns the job with a micro-batch size that suits a CPU, unless `--set` gives a size.

    A run's size may have been chosen for a large GPU, and a host that runs out of memory kills the process.
    """
    is_overridden = "data.batch_seconds" in dict(map(parse_override, overrides))
    if ranks.on_cpu and not is_overridden and (job.data.budget_seconds or 0) > _MAX_CPU_BATCH_SECONDS:
        return replace_keys(job, "data", batch_seconds=_MAX_CPU_BATCH_SECONDS)
    return job


def safe_data_settings(settings: DataSection, manifest: Path, override_keys: Collection[str]) -> DataSection:
    """Returns a stored job's [data] section for reading this manifest.

    Keys that are unsafe, or that may not suit the manifest, are reset. A key that `--set` has given is kept.
    """
    # The model may be someone else's, so its job may neither run commands nor choose where files are written.
    resets: dict[str, Any] = {"allow_pipes": False, "cache_dir": None}
    train_manifests = [corpus.path for corpus in settings.corpora]
    job_manifests = [*train_manifests, *settings.valid.values(), *settings.test.values()]
    # The job's audio root, columns and encoding apply only to manifests in the same folders as its own. In any
    # other manifest, a path such as "clips/1.wav" may mean a different file from the one under the job's root.
    if manifest.resolve().parent not in {path.resolve().parent for path in job_manifests}:
        resets |= {"audio_root": None, "audio_column": None, "text_column": None, "encoding": "utf-8"}
    update = {key: value for key, value in resets.items() if f"data.{key}" not in override_keys}
    return settings.model_copy(update=update)


@dataclass(frozen=True)
class Recognizer:
    """All ranks call each method together, and share the decoding."""

    name: str  # the checkpoint's path, or the pretrained model's name
    model: nn.Module
    evaluator: Evaluator
    override_keys: Collection[str]  # the keys that `--set` has given

    @classmethod
    def load(
        cls,
        name: str,
        overrides: Sequence[str],
        base: Path | None,
        ranks: Ranks,
        command: Command,
        with_timestamps: bool = False,
        needs_words: bool = False,
    ) -> "Recognizer":
        """Loads the checkpoint, run or pretrained model that `name` gives. `overrides` are the values of `--set`.

        `base` is the value of `--base`: the new place of the frozen tensors that a checkpoint leaves out, if any.
        `with_timestamps` asks for the times of segments. With `needs_words`, a model without word times is refused.
        """

        def load_once() -> Recognizer:
            resolved = open_model(name, overrides, ranks)
            family = resolved.family
            if needs_words and isinstance(family, BuiltinFamily) and not family.has_word_times:
                raise no_word_times_error(resolved.name)
            job = with_cpu_batch_limit(resolved.job, ranks, overrides)
            decode = job.decode
            is_pretrained = resolved.checkpoint is None
            # Timestamps are turned on only for a pretrained model. A checkpoint keeps its job's setting, since Whisper
            # forgets how to write them if it is fine-tuned without them.
            if with_timestamps and is_pretrained and isinstance(family, BuiltinFamily):
                decode = family.with_timestamps(decode)
            precision = DecodingPrecision.of(job, ranks.device)
            if ranks.is_main:
                _warn_of_settings(overrides, ranks, precision, command)
            with_loss = command == "evaluate"
            evaluator = Evaluator(
                family, job.data, decode_settings(decode, family), ranks, with_loss, precision.half_type
            )
            model = load_model(family, resolved.checkpoint, base, ranks.device, precision)
            return cls(resolved.name, model, evaluator, dict(map(parse_override, overrides)).keys())

        return retry_if_pruned(name, ranks, load_once)

    @property
    def ranks(self) -> Ranks:
        return self.evaluator.ranks

    def progress(self, activity: str, total_seconds: float) -> Progress:
        return Progress(activity, total_seconds, is_shown=self.ranks.is_main)

    def run(self, corpus: Corpus, task: Task, progress: Progress) -> EvaluationResult:
        """Runs the model on the corpus. Unreadable audio is no error, and the result lists it."""
        self.evaluator.family.check(corpus)  # raises if the model cannot take this data
        return replace(self.evaluator, task=task).run(self.model, corpus, progress=progress)

    def transcribe(
        self, files: Sequence[str], channel: int | None = None, with_words: bool = False
    ) -> list[Transcript]:
        """Decodes audio files. Without a `channel`, all channels are mixed. A model may lack the words' times."""
        utterances = [Utterance(key=file, source=file, channel=channel) for file in files]
        corpus = self.ranks.on_main(lambda: _measure_files(utterances))
        return self._decode(corpus, Task.DECODE_WITH_WORDS if with_words else Task.DECODE).transcripts

    def require_words(self, transcripts: Iterable[Transcript]) -> None:
        """Raises if a text has no words. For a family of the user's own, only its output can tell."""
        if not isinstance(self.evaluator.family, BuiltinFamily):
            for transcript in transcripts:
                if transcript.text and not transcript.words:
                    raise no_word_times_error(self.name)

    def open_index(self, manifest: Path, needs_text: bool = True) -> Index:
        """Returns the index of a manifest in any format. The lines that gave no row are in its `faults`."""
        indexer = Indexer(self.ranks, self.data_settings_for(manifest))
        return indexer.measured_index(absolute(manifest), needs_text=needs_text)

    def open_rows(self, manifests: Sequence[Path]) -> Rows:
        return Rows([self.open_index(manifest) for manifest in manifests])

    def evaluate(self, manifest: Path, hypotheses_file: OutputPath | None, whole: bool = False) -> dict[str, Any]:
        """Scores a manifest, and returns the fields of `evaluate --json`.

        A recording with subtitles normally gives several rows, each a stretch of it. With `whole`, it is a single row.
        """
        ranks = self.evaluator.ranks
        rows = Indexer(ranks, self.data_settings_for(manifest)).scored_rows(absolute(manifest), whole)
        result = self._decode(Corpus.of(rows), Task.DECODE)
        return ranks.on_main(lambda: self._score(result, hypotheses_file))

    def _score(self, result: EvaluationResult, hypotheses_file: OutputPath | None) -> dict[str, Any]:
        fields = {**result.fields, "model": self.name}
        lines = []
        scored = []
        for row, (utterance, seconds) in enumerate(result.corpus):
            text = result.transcripts[row].text
            lines.append(format_hypothesis_line(utterance.key, utterance.target, text))
            scored.append(ScoredUtterance(utterance.target, text, utterance.speaker, seconds, result.languages[row]))
        if hypotheses_file is not None:
            hypotheses_file.write(b"".join(lines))
        if isinstance(result.decode, HotwordSection) and result.decode.hotwords is not None:
            fields |= score_hotwords(scored, [hotword.text for hotword in read_hotwords(result.decode.hotwords)])
        return fields | break_down_errors(scored, result.decode.normalize)

    def data_settings_for(self, manifest: Path) -> DataSection:
        return safe_data_settings(self.evaluator.data, manifest, self.override_keys)

    def _decode(self, corpus: Corpus, task: Task) -> EvaluationResult:
        """Decodes the corpus. Unlike in validation, any unreadable audio is an error."""
        result = self.run(corpus, task, self.progress("Decoding", float(corpus.seconds.sum())))
        if result.failures:
            raise UserError("\n".join(result.failures[:_MAX_SHOWN_FAILURES]))
        return result


def no_word_times_error(model_name: str) -> UserError:
    return UserError(
        f"{model_name} gives no word times. Whisper, transducers and CTC models do, "
        "as do SenseVoice and a Conformer with a CTC head."
    )


def _warn_of_settings(overrides: Sequence[str], ranks: Ranks, precision: DecodingPrecision, command: Command) -> None:
    warnings = [
        devices.unused_gpu_warning(device_setting(overrides), ranks.device),
        devices.emulated_bf16_warning(precision.name, ranks.device, "decode.precision"),
    ]
    warnings += unread_key_warnings(dict(map(parse_override, overrides)), _UNREAD_KEYS[command], command)
    for warning in warnings:
        if warning:
            show_warning(warning)


def _measure_files(utterances: Sequence[Utterance]) -> Corpus:
    """Returns the files with their lengths. It warns of odd files, and raises for the first that cannot be read."""
    seconds = []
    # Every file is opened (`trust=False`), and none is refused for its length (`limit=False`). The fingerprints are not
    # used, but computing them decodes some samples, and some quirks show only in the samples.
    measured = find_lengths(utterances, trust=False, limit=False, with_fingerprints=True)
    for utterance, info in zip(utterances, measured, strict=True):
        if isinstance(info, Fault):
            raise DataError(info)
        for quirk in Quirk(info.quirks):  # bit flags for oddities, such as a header with a wrong length
            show_warning(f"{utterance.name} {WARNINGS[quirk]}.")
        seconds.append(info.seconds)
    return Corpus(utterances, np.array(seconds))
