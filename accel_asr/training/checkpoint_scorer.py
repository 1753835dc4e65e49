"""Scores models other than the one in training: a checkpoint, an average, or the weights that the run began with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import Scores
from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.data.index.corpus import Corpus
from accel_asr.engine.decoding import DecodingPrecision
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.inference.evaluator import EvaluationResult, Evaluator, SetKind, never_stop
from accel_asr.inference.loading import load_model
from accel_asr.job import DecodeSection, Job
from accel_asr.models.family import Family
from accel_asr.reporting.formatting import format_scores
from accel_asr.reporting.reporter import Reporter
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.setup.model import build_new_model


@dataclass(frozen=True)
class CheckpointScorer:
    """Loads models and decodes with them. All ranks call each method together."""

    job: Job
    family: Family  # the code for this kind of model; it must have loaded its assets, such as the vocabulary
    ranks: Ranks
    reporter: Reporter
    should_stop: Callable[[], object] = never_stop
    base_path: Path | None = None  # `--base`: the new place of the frozen tensors that checkpoints leave out

    @property
    def run_dir(self) -> RunDir:
        return RunDir(self.job.output_dir)

    def score(
        self, checkpoint: Checkpoint, sets: Mapping[str, Corpus], kind: SetKind, decode: DecodeSection
    ) -> dict[str, EvaluationResult]:
        """Returns the checkpoint's result on each set."""
        return self.score_model(self.load(checkpoint), sets, kind, decode)

    def load(self, checkpoint: Checkpoint) -> nn.Module:
        precision = DecodingPrecision.of(self.job, self.ranks.device)
        return load_model(self.family, checkpoint, self.base_path, self.ranks.device, precision)

    def score_model(
        self, model: nn.Module, sets: Mapping[str, Corpus], kind: SetKind, decode: DecodeSection
    ) -> dict[str, EvaluationResult]:
        return self._evaluator(decode).run_sets(model, sets, kind, self.should_stop)

    def score_base(self, corpus: Corpus, decode: DecodeSection) -> Scores:
        """Rebuilds the base, which here means the model before the run's first step, and returns its scores.

        They are empty if any rank cannot rebuild it, for example because `model.init_from` no longer exists.
        """
        model = None
        local_error = None
        try:
            # The None is the flag `--base`, which would say where the frozen tensors of `model.init_from` have moved.
            warm_start = WarmStart(self.job.model, None, self.reporter.warn) if self.job.model.init_from else None
            model = build_new_model(self.job, self.family, warm_start).module
        except UserError as error:
            local_error = str(error)
        if message := self.ranks.first_truthy(local_error):  # all ranks give up if one does, since they decode together
            self.reporter.warn(f"The base cannot be validated again, so the result is not compared with it. {message}")
            return {}
        assert model is not None
        scores = self._evaluator(decode).run(model.to(self.ranks.device).eval(), corpus).scores
        self.reporter.say(f"valid of the base: {format_scores(scores)}")
        return scores

    def _evaluator(self, decode: DecodeSection) -> Evaluator:
        half_type = DecodingPrecision.of(self.job, self.ranks.device).half_type
        return Evaluator(self.family, self.job.data, decode, self.ranks, half_type=half_type)
