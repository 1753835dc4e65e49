"""A loaded model that transcribes files and scores manifests, for `transcribe`, `evaluate` and the Python interface."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from accel_asr.data.audio.lengths import find_lengths
from accel_asr.data.audio.quirks import WARNINGS, Quirk
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.utterance import DataError, Fault, Utterance
from accel_asr.engine import devices
from accel_asr.engine.decoding import DecodingPrecision
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.inference.evaluator import EvaluationResult, Evaluator
from accel_asr.inference.loading import load_model, open_model, retry_if_pruned
from accel_asr.job import DataSection, Job
from accel_asr.job.changes import replace_keys
from accel_asr.job.placeholder import device_setting
from accel_asr.job.source import parse_override
from accel_asr.job.values import absolute
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.ineffective_keys import unread_key_warnings
from accel_asr.models.resolution import decode_settings
from accel_asr.run_dir.hypotheses import format_hypothesis_line
from accel_asr.run_dir.outputs import OutputPath
from accel_asr.scoring.breakdown import ScoredUtterance, break_down_errors
from accel_asr.utils.terminal import show_warning

_MAX_CPU_BATCH_SECONDS = 240.0  # a rule of thumb; see `with_cpu_batch_limit`
_MAX_SHOWN_FAILURES = 10
# Patterns, separated by spaces, of the keys that `evaluate` reads and `transcribe` does not.
_MANIFEST_KEYS = (
    "decode.normalize data.audio_root data.*_column data.encoding data.allow_pipes data.cache_dir data.subtitles "
    "data.join data.max_seconds data.max_gap_seconds data.gap_share data.find_speech"
)


class Purpose(Enum):
    """What a model is loaded for."""

    EVALUATE = auto()
    TRANSCRIBE = auto()
    TRANSCRIBE_WITH_TIMES = auto()  # the output needs the times of segments, as subtitles do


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


@dataclass(frozen=True)
class Recognizer:
    """All ranks call each method together, and share the decoding."""

    name: str  # the checkpoint's path, or the pretrained model's name
    model: nn.Module
    evaluator: Evaluator
    override_keys: Collection[str]  # the keys that `--set` has given

    @classmethod
    def load(
        cls, name: str, overrides: Sequence[str], base: Path | None, ranks: Ranks, purpose: Purpose
    ) -> "Recognizer":
        """Loads the checkpoint, run or pretrained model that `name` gives. `overrides` are the values of `--set`.

        `base` is the value of `--base`: the new place of the frozen tensors that a checkpoint leaves out, if any.
        """

        def load_once() -> Recognizer:
            resolved = open_model(name, overrides, ranks)
            family = resolved.family
            job = with_cpu_batch_limit(resolved.job, ranks, overrides)
            decode = job.decode
            is_pretrained = resolved.checkpoint is None
            # Timestamps are turned on only for a pretrained model. A checkpoint keeps its job's setting, since Whisper
            # forgets how to write them if it is fine-tuned without them.
            if purpose is Purpose.TRANSCRIBE_WITH_TIMES and is_pretrained and isinstance(family, BuiltinFamily):
                decode = family.with_timestamps(decode)
            precision = DecodingPrecision.of(job, ranks.device)
            if ranks.is_main:
                _warn_of_settings(overrides, ranks, precision, purpose)
            with_loss = purpose is Purpose.EVALUATE
            evaluator = Evaluator(
                family, job.data, decode_settings(decode, family), ranks, with_loss, precision.half_type
            )
            model = load_model(family, resolved.checkpoint, base, ranks.device, precision)
            return cls(resolved.name, model, evaluator, dict(map(parse_override, overrides)).keys())

        return retry_if_pruned(name, ranks, load_once)

    def transcribe(self, files: Sequence[str], channel: int | None = None) -> EvaluationResult:
        """Decodes audio files. Without a `channel`, all channels are mixed."""
        utterances = [Utterance(key=file, source=file, channel=channel) for file in files]
        return self._decode(self.evaluator.ranks.on_main(lambda: _measure_files(utterances)))

    def evaluate(self, manifest: Path, hypotheses_file: OutputPath | None, whole: bool = False) -> dict[str, Any]:
        """Scores a manifest, and returns the fields of `evaluate --json`. Only the main rank gets all of them.

        A recording with subtitles normally gives several rows, each a stretch of it. With `whole`, it is a single row.
        """
        ranks = self.evaluator.ranks
        rows = Indexer(ranks, self._data_settings_for(manifest)).scored_rows(absolute(manifest), whole)
        result = self._decode(Corpus.of(rows))
        fields = {**result.fields, "model": self.name}
        if not ranks.is_main:
            return fields

        lines = []
        scored = []
        for row, (utterance, seconds) in enumerate(result.corpus):
            text = result.transcripts[row].text
            lines.append(format_hypothesis_line(utterance.key, utterance.target, text))
            scored.append(ScoredUtterance(utterance.target, text, utterance.speaker, seconds, result.languages[row]))
        if hypotheses_file is not None:
            hypotheses_file.write(b"".join(lines))
        return fields | break_down_errors(scored, result.decode.normalize)

    def _data_settings_for(self, manifest: Path) -> DataSection:
        """Returns the job's [data] section for reading this manifest.

        Keys that are unsafe, or that may not suit the manifest, are reset. A key that `--set` has given is kept.
        """
        settings = self.evaluator.data
        # The model may be someone else's, so its job may neither run commands nor choose where files are written.
        resets: dict[str, Any] = {"allow_pipes": False, "cache_dir": None}
        train_manifests = [corpus.path for corpus in settings.corpora]
        job_manifests = [*train_manifests, *settings.valid.values(), *settings.test.values()]
        # The job's audio root, columns and encoding apply only to manifests in the same folders as its own. In any
        # other manifest, a path such as "clips/1.wav" may mean a different file from the one under the job's root.
        if manifest.resolve().parent not in {path.resolve().parent for path in job_manifests}:
            resets |= {"audio_root": None, "audio_column": None, "text_column": None, "encoding": "utf-8"}
        update = {key: value for key, value in resets.items() if f"data.{key}" not in self.override_keys}
        return settings.model_copy(update=update)

    def _decode(self, corpus: Corpus) -> EvaluationResult:
        """Decodes the corpus. Unlike in validation, any unreadable audio is an error."""
        self.evaluator.family.check(corpus)  # raises if the model cannot take this data
        result = self.evaluator.run(self.model, corpus)
        if result.failures:
            raise UserError("\n".join(result.failures[:_MAX_SHOWN_FAILURES]))
        return result


def _warn_of_settings(overrides: Sequence[str], ranks: Ranks, precision: DecodingPrecision, purpose: Purpose) -> None:
    warnings = [
        devices.unused_gpu_warning(device_setting(overrides), ranks.device),
        devices.emulated_bf16_warning(precision.name, ranks.device, "decode.precision"),
    ]
    if purpose is not Purpose.EVALUATE:
        warnings += unread_key_warnings(dict(map(parse_override, overrides)), _MANIFEST_KEYS, "transcribe")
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
