"""Validation and decoding. Each utterance is scored once, and the result does not depend on who decoded it."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from accel_asr import scoring, totals
from accel_asr.checkpoint.state import Scores, State, Validation
from accel_asr.data.batches import Batch, Batches, ScoringBatches
from accel_asr.data.corpus import Corpus
from accel_asr.data.loader import build_loader, iterating, worker_count
from accel_asr.data.plan import Plan
from accel_asr.engine import launcher
from accel_asr.engine.plain import Engine
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import RunError, UserError
from accel_asr.job import DataSection, DecodeSection
from accel_asr.models.family import Family
from accel_asr.reporting.reporter import Reporter, rounded
from accel_asr.seeding import Stream, seed_everything


class InterruptedByStop(Exception):
    """All ranks agreed to give up decoding."""


@dataclass
class Decoded:
    """What one micro-batch gave."""

    index: int
    hypotheses: dict[int, str]
    failures: list[str]
    sums: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    hypotheses: list[str]  # in the corpus's order; empty for audio that could not be read
    failures: list[str]
    scores: Scores

    @property
    def fields(self) -> dict[str, Any]:
        return {**self.scores, "utterances": len(self.hypotheses)}


@dataclass(frozen=True)
class Evaluator:
    family: Family
    data: DataSection
    decode: DecodeSection
    ranks: Ranks
    with_loss: bool = True
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    def run(self, model: nn.Module, corpus: Corpus, should_stop: Callable[[], object] = bool) -> Result:
        """The ranks take one micro-batch each per round, and all call `should_stop` before every round."""
        ranks = self.ranks
        # Neighbours in length share a round, so that no rank waits long for another.
        plan = sorted(Plan(corpus.seconds, self.data).epoch(0), key=lambda batch: -corpus.seconds[batch.rows].max())
        workers = min(worker_count(self.data, ranks.device, launcher.local_cores()), len(plan) // 4)
        batches = (ScoringBatches if self.with_loss else Batches)(corpus, self.family)
        loader = build_loader(batches, lambda: plan[ranks.rank :: ranks.world_size], workers, ranks.device)
        own = []
        with iterating(loader) as stream:
            for _ in range(0, len(plan), ranks.world_size):
                if should_stop():
                    raise InterruptedByStop
                if (batch := next(stream, None)) is not None:
                    own.append(self._decode(model, batch.to(ranks.device, non_blocking=ranks.device.type == "cuda")))
        return self._combine([decoded for share in ranks.collect(own) for decoded in share], corpus)

    @torch.no_grad()
    def _decode(self, model: nn.Module, batch: Batch) -> Decoded:
        if not batch.rows:
            return Decoded(batch.plan.index, {}, batch.failures)
        seed_everything(0, Stream.VALIDATE, 0, batch.plan.index, self.ranks.device)
        with self.autocast():
            texts = self.family.decode(model, batch.inputs, self.decode)
            if len(texts) != len(batch.rows):
                raise RunError(f"The family's `decode` gave {len(texts)} hypotheses for {len(batch.rows)} utterances.")
            decoded = Decoded(batch.plan.index, dict(zip(batch.rows, texts, strict=True)), batch.failures)
            if self.with_loss and batch.count:
                sums = totals.sums_of(model(**(batch.loss_inputs or batch.inputs)), batch.count, self.family.metrics)
                decoded.sums = {name: float(value) for name, value in sums.items()}
        return decoded

    def _combine(self, batches: list[Decoded], corpus: Corpus) -> Result:
        texts, failures, sums = dict[int, str](), list[str](), Counter[str]()
        for batch in sorted(batches, key=lambda batch: batch.index):
            texts.update(batch.hypotheses)
            failures += batch.failures
            sums.update(batch.sums)
        hypotheses = [texts.get(row, "") for row in range(len(corpus))]
        pairs = zip((utterance.target for utterance in corpus.utterances), hypotheses, strict=True)
        scores = {**totals.means(sums, self.family.metrics), **scoring.error_rates(pairs, self.decode.normalize)}
        return Result(hypotheses, failures, {name: rounded(value) for name, value in scores.items()})


def score_sets(
    evaluator: Evaluator,
    model: nn.Module,
    sets: Mapping[str, Corpus],
    should_stop: Callable[[], object],
    reporter: Reporter,
    event: str,
    step: int,
) -> list[Scores]:
    """Nothing is reported until all sets are done, so that an interrupted validation can be repeated whole."""
    results = {name: evaluator.run(model, corpus, should_stop) for name, corpus in sets.items()}
    for name, result in results.items():
        if len(result.failures) > min(evaluator.data.max_unreadable, len(result.hypotheses) - 1):
            raise UserError(
                f'{len(result.failures):,} of the {len(result.hypotheses):,} utterances of the {event} set "{name}" '
                f"could not be read, which is all or more than data.max_unreadable. The last: {result.failures[-1]}"
            )
    for name, result in results.items():
        for failure in result.failures:
            reporter.warn(f"Scored as an empty hypothesis: {failure}")
        reporter.event(event, step, {"set": name, **result.fields})
    return [result.scores for result in results.values()]


@dataclass(frozen=True)
class Validator:
    evaluator: Evaluator
    engine: Engine
    sets: Mapping[str, Corpus]
    reporter: Reporter

    def validate(self, state: State, should_stop: Callable[[], object]) -> None:
        """The first set's scores go into the state. After a stop, the validation stays due."""
        if self.sets:
            try:
                with self.engine.whole_model() as model:
                    scores = score_sets(
                        self.evaluator, model, self.sets, should_stop, self.reporter, "valid", state.step
                    )
            except InterruptedByStop:
                return
            state.scores = scores[0]
            state.history.append(Validation(step=state.step, scores=state.scores))
        state.validation_due = False
