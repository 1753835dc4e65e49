"""Using a trained model: `evaluate` and `transcribe`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_asr import disk
from accel_asr.checkpoint.base import whole_weights
from accel_asr.checkpoint.folder import JOB_FILE, Checkpoint
from accel_asr.checkpoint.store import find_model
from accel_asr.checkpoint.weights import load_weights
from accel_asr.data.corpus import Corpus, measure_all
from accel_asr.data.manifest import Utterance, read_manifest
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError, listed
from accel_asr.evaluate import Evaluator, Result
from accel_asr.job import Job
from accel_asr.job.source import JobSource, parse_override
from accel_asr.job.values import absolute
from accel_asr.models.family import Family
from accel_asr.models.registry import decoding, family_of, resolve_job, users_code
from accel_asr.patterns import matches
from accel_asr.reporting.terminal import show_warning
from accel_asr.run.jobs import CODE_DIR

_SETTABLE = ("decode", "data.batch_seconds", "data.batch_size", "data.workers", "data.audio_root", CODE_DIR)


def load_model(family: Family, checkpoint: Checkpoint, base: Path | None, device: torch.device) -> nn.Module:
    if device.type == "cuda":  # so that a run's test and a later `evaluate` agree
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    model = family.build()
    load_weights(model, whole_weights(checkpoint, base), checkpoint.path)
    return model.to(device).eval()


def _job_of(checkpoint: Checkpoint, overrides: Sequence[str]) -> Job:
    keys = [parse_override(override)[0] for override in overrides]
    source = JobSource(checkpoint.path / JOB_FILE, overrides)
    if CODE_DIR not in keys and (references := users_code(source.table["model"])):
        # A model that someone sent must not bring along code that runs unasked.
        code_dir = (source.folder / str(source.table["model"].get("code_dir", "."))).resolve()
        if code_dir.is_relative_to((checkpoint.run or checkpoint.path).resolve()) or ".." in str(
            source.table["model"].get("code_dir")
        ):
            raise UserError(
                f"{checkpoint.path} would run {listed(references)}, which came with it. "
                f"If you trust that code, add --set {CODE_DIR}={code_dir}"
            )
    job = resolve_job(source)
    if unread := [key for key in keys if not any(matches(one, key) for one in _SETTABLE)]:
        raise UserError(f"--set {unread[0]} has no effect on a trained model. You can set {listed(_SETTABLE, 9)}.")
    return job


@dataclass(frozen=True)
class Recognizer:
    path: Path
    model: nn.Module
    evaluator: Evaluator
    root_is_given: bool

    @classmethod
    def load(
        cls, path: Path, overrides: Sequence[str], base: Path | None, ranks: Ranks, with_loss: bool
    ) -> "Recognizer":
        checkpoint = ranks.on_main(lambda: find_model(absolute(path), show_warning))
        job = _job_of(checkpoint, overrides)
        family = family_of(job)
        family.restore(checkpoint.assets)
        evaluator = Evaluator(family, job.data, decoding(job.decode, family), ranks, with_loss)
        root_is_given = "data.audio_root" in dict(map(parse_override, overrides))
        return cls(checkpoint.path, load_model(family, checkpoint, base, ranks.device), evaluator, root_is_given)

    def _audio_root(self, manifest: Path) -> Path | None:
        """The job's root goes for manifests that lie beside its own. Others may use the same names for other audio."""
        data = self.evaluator.data
        folders = {path.resolve().parent for path in (*data.train, *data.valid.values(), *data.test.values())}
        return data.audio_root if self.root_is_given or manifest.resolve().parent in folders else None

    def _decode(self, utterances: Sequence[Utterance]) -> Result:
        corpus = Corpus(utterances, self.evaluator.ranks.on_main(lambda: measure_all(utterances)))
        corpus.refuse_undecodable()
        result = self.evaluator.run(self.model, corpus)
        if result.failures:
            raise UserError("\n".join(result.failures[:10]))
        return result

    def transcribe(self, files: Sequence[str]) -> list[str]:
        return self._decode([Utterance(key=file, source=file) for file in files]).hypotheses

    def evaluate(self, manifest: Path, hypotheses_file: Path | None) -> dict[str, Any]:
        if hypotheses_file is not None:
            _check_hypotheses_file(hypotheses_file)
        utterances = read_manifest(manifest, self._audio_root(manifest))
        result, decode = self._decode(utterances), self.evaluator.decode
        if hypotheses_file is not None and self.evaluator.ranks.is_main:
            rows = (
                {"key": one.key, "reference": one.target, "hypothesis": hypothesis}
                for one, hypothesis in zip(utterances, result.hypotheses, strict=True)
            )
            disk.write_file(
                hypotheses_file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
            )
        return {**result.fields, "decoder": decode.method, "normalizer": decode.normalize, "model": str(self.path)}


def _check_hypotheses_file(path: Path) -> None:
    """Before the decoding, which may take long. A slip of the hand must not cost a manifest."""
    if path.exists():
        if not path.is_file():
            raise UserError(f"--hyp: {path} is not a plain file.")
        with path.open("rb") as file:
            if (first := file.readline(1 << 20)) and b'"hypothesis"' not in first:
                raise UserError(f"--hyp: {path} exists and holds no hypotheses, so it is not overwritten.")
    path.parent.mkdir(parents=True, exist_ok=True)
