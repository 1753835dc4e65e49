"""Using a trained model: `evaluate` and `transcribe`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from accel_asr.data.audio.lengths import lengths_of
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
from accel_asr.job.changes import updated
from accel_asr.job.placeholder import device_setting
from accel_asr.job.source import parse_override
from accel_asr.job.values import absolute
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.ineffective_keys import unread_key_warnings
from accel_asr.models.registry import decode_settings
from accel_asr.run_dir import hypotheses
from accel_asr.run_dir.outputs import OutputPath
from accel_asr.scoring.alignment import Scored, details
from accel_asr.utils.terminal import show_warning

# A run's budget may have been sized for a large GPU. A host that runs out of memory kills the process.
_MOST_CPU_SECONDS = 240.0
_ONLY_FOR_MANIFESTS = (
    "decode.normalize data.audio_root data.*_column data.encoding data.allow_pipes data.cache_dir data.subtitles "
    "data.join data.max_seconds data.max_gap_seconds data.gap_share data.find_speech"
)


def decoding_ranks(overrides: Sequence[str]) -> Ranks:
    """A model decodes on whatever this machine has, wherever it was trained, unless `--set` names a device."""
    return Ranks(device_setting(overrides))


def within_host_memory(job: Job, ranks: Ranks, overrides: Sequence[str]) -> Job:
    is_given = "data.batch_seconds" in dict(map(parse_override, overrides))
    if ranks.on_cpu and not is_given and (job.data.budget_seconds or 0) > _MOST_CPU_SECONDS:
        return updated(job, "data", batch_seconds=_MOST_CPU_SECONDS)
    return job


def _measured_with_warnings(utterances: Sequence[Utterance]) -> Corpus:
    """Names each file that has a quirk. The first bad file is an error."""
    seconds = []
    lengths = lengths_of(utterances, trust=False, limit=False, with_fingerprints=True)
    for utterance, length in zip(utterances, lengths, strict=True):
        if isinstance(length, Fault):
            raise DataError(length)
        for quirk in Quirk(length.quirks):
            show_warning(f"{utterance.name} {WARNINGS[quirk]}.")
        seconds.append(length.seconds)
    return Corpus(utterances, np.array(seconds))


@dataclass(frozen=True)
class Recognizer:
    name: str
    model: nn.Module
    evaluator: Evaluator
    given: Collection[str]  # the keys of --set

    @classmethod
    def load(
        cls, name: str, overrides: Sequence[str], base: Path | None, ranks: Ranks, with_loss: bool, timed: bool = False
    ) -> "Recognizer":
        return retry_if_pruned(name, ranks, lambda: cls._load(name, overrides, base, ranks, with_loss, timed))

    @classmethod
    def _load(
        cls, name: str, overrides: Sequence[str], base: Path | None, ranks: Ranks, with_loss: bool, timed: bool
    ) -> "Recognizer":
        found = open_model(name, overrides, ranks)
        job, family = found.job, found.family
        if timed and found.checkpoint is None and isinstance(family, BuiltinFamily):
            job = job.model_copy(update={"decode": family.with_timestamps(job.decode)})
        given = dict(map(parse_override, overrides))
        job = within_host_memory(job, ranks, overrides)
        precision = DecodingPrecision.of(job, ranks.device)
        if ranks.is_main:
            unused_gpu = devices.unused_gpu_warning(device_setting(overrides), ranks.device)
            emulated = devices.emulated_bf16_warning(precision.name, ranks.device, "decode.precision")
            unread = [] if with_loss else unread_key_warnings(given, _ONLY_FOR_MANIFESTS, "transcribe")
            for warning in filter(None, [unused_gpu, emulated, *unread]):
                show_warning(warning)
        evaluator = Evaluator(
            family, job.data, decode_settings(job.decode, family), ranks, with_loss, precision.half_type
        )
        return cls(found.name, load_model(family, found.checkpoint, base, ranks.device, precision), evaluator, given)

    def _reading(self, manifest: Path) -> DataSection:
        """The job's root goes for manifests that lie beside its own. Others may use the same names for other audio."""
        data = self.evaluator.data
        paths = (*(one.path for one in data.corpora), *data.valid.values(), *data.test.values())
        unless_given: dict[str, Any] = {"allow_pipes": False, "cache_dir": None}  # the model may be someone else's
        if manifest.resolve().parent not in {path.resolve().parent for path in paths}:
            unless_given |= {"audio_root": None, "audio_column": None, "text_column": None, "encoding": "utf-8"}
        return data.model_copy(update={k: v for k, v in unless_given.items() if f"data.{k}" not in self.given})

    def _decode(self, corpus: Corpus) -> EvaluationResult:
        self.evaluator.family.check(corpus)
        result = self.evaluator.run(self.model, corpus)
        if result.failures:
            raise UserError("\n".join(result.failures[:10]))
        return result

    def transcribe(self, files: Sequence[str], channel: int | None = None) -> EvaluationResult:
        utterances = [Utterance(key=file, source=file, channel=channel) for file in files]
        return self._decode(self.evaluator.ranks.on_main(lambda: _measured_with_warnings(utterances)))

    def evaluate(self, manifest: Path, hypotheses_file: OutputPath | None, whole: bool = False) -> dict[str, Any]:
        utterances = Indexer(self.evaluator.ranks, self._reading(manifest)).scored_rows(absolute(manifest), whole)
        result = self._decode(corpus := Corpus.of(utterances))
        if hypotheses_file is not None and self.evaluator.ranks.is_main:
            pairs = zip(utterances, result.hypotheses, strict=True)
            hypotheses_file.write(
                b"".join(hypotheses.format_hypothesis_line(one.key, one.target, text) for one, text in pairs)
            )
        heard = zip(corpus, result.hypotheses, result.languages, strict=True)
        scored = [Scored(row.target, text, row.speaker, seconds, language) for (row, seconds), text, language in heard]
        more = details(scored, result.decode.normalize) if self.evaluator.ranks.is_main else {}
        return {**result.fields, "model": self.name, **more}
