"""Validation and decoding. Each utterance is scored once, and the result does not depend on who decoded it."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from accel_asr import scoring
from accel_asr.checkpoint.state import Scores, State, Validation
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Batches, ScoringBatches
from accel_asr.data.sampling.loader import build_loader, iterating, largest_batch_bytes, worker_count
from accel_asr.data.sampling.long_audio import Pieces
from accel_asr.data.sampling.plan import BatchPlan
from accel_asr.data.utterance import Utterance
from accel_asr.engine import launcher
from accel_asr.engine.plain import Engine
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import TooLargeToDecode, UserError
from accel_asr.inference.batch_decoding import BatchDecoder, Decoded
from accel_asr.inference.joining import DecodedPiece, join_pieces
from accel_asr.job import DataSection, DecodeSection
from accel_asr.models.family import Family
from accel_asr.models.transcript import Transcript
from accel_asr.reporting.reporter import Reporter, rounded
from accel_asr.run_dir.hypotheses import Hypothesis
from accel_asr.training import metric_accumulator as totals

_USUAL_SECONDS = 30.0
_DIGEST_LENGTH = 16


class InterruptedByStop(Exception):
    """All ranks agreed to give up decoding."""


def language_of(utterance: Utterance, family: Family) -> str | None:
    """The row's language, or else the job's `model.language`."""
    return utterance.language or getattr(family.options, "language", None)


@dataclass(frozen=True)
class EvaluationResult:
    hypotheses: list[str]  # in the corpus's order; empty for audio that could not be read
    transcripts: list[Transcript]  # the same texts, with times from each recording's start
    languages: list[str | None]  # that each row was scored in
    failures: list[str]
    unreadable: frozenset[int]  # the rows that the scores leave out
    scores: Scores
    decode: DecodeSection
    empty: float  # the share of the utterances with speech that got no text

    def rows(self, corpus: Corpus, step: int) -> list[Hypothesis]:
        return [
            Hypothesis.of(step, utterance, seconds, self.hypotheses[row], self.languages[row])
            for row, (utterance, seconds) in enumerate(corpus)
            if row not in self.unreadable
        ]

    @property
    def fields(self) -> dict[str, Any]:
        size = {"utterances": len(self.hypotheses) - len(self.unreadable)}
        if self.unreadable:
            size["unreadable"] = len(self.unreadable)
        how = {"decoder": self.decode.method, "normalizer": self.decode.normalize}
        return {**self.scores, **size, "empty": rounded(self.empty), **how}


@dataclass(frozen=True)
class Evaluator:
    family: Family
    data: DataSection
    decode: DecodeSection
    ranks: Ranks
    with_loss: bool = True
    half_type: torch.dtype | None = None  # of autocast
    in_training: bool = False

    def run(self, model: nn.Module, corpus: Corpus, should_stop: Callable[[], object] = bool) -> EvaluationResult:
        """The ranks take one micro-batch each per round, and all call `should_stop` before every round."""

        def check() -> None:
            if should_stop():
                raise InterruptedByStop

        ranks, pieces = self.ranks, Pieces.cut(corpus, *self._limits(), check)
        seconds, least = pieces.corpus.seconds, self.family.least_decoded_seconds(self.decode)
        whole_plan = BatchPlan(seconds, self.data, least_seconds=least)
        # Neighbours in length share a round, so that no rank waits long for another.
        plan = sorted(whole_plan.epoch(0), key=lambda one: -seconds[one.rows].max())
        workers = min(worker_count(self.data, ranks.device, launcher.local_cores()), len(plan) // 4)
        batches = ScoringBatches(pieces, self.family) if self.with_loss else Batches(pieces.corpus, self.family)
        size = largest_batch_bytes(whole_plan, self.family.sample_rate)
        loader = build_loader(batches, lambda: plan[ranks.rank :: ranks.world_size], workers, ranks.device, size)
        decoder = BatchDecoder(
            self.family, model, batches, self.decode, ranks.device, self.half_type, self.with_loss, self.in_training
        )
        own: list[Decoded] = []
        with iterating(loader) as stream:
            for _ in range(0, len(plan), ranks.world_size):
                check()
                # A rank that has given up still meets the others, so that all of them can save before they stop.
                if not (own and own[-1].too_large) and (batch := next(stream, None)) is not None:
                    own += decoder.decode(batch)
        decoded = [part for share in ranks.all_gather(own) for part in share]
        if too_large := next((part.too_large for part in decoded if part.too_large), None):
            raise TooLargeToDecode(
                f"Out of memory while decoding {too_large} on its own. Lower decode.max_seconds and "
                "decode.piece_seconds, decode greedily, or free some of the device's memory."
            )
        return self._combine(decoded, corpus, pieces)

    def _limits(self) -> tuple[float, float]:
        """The longest audio that is decoded whole, and the longest piece of any longer."""
        piece = _USUAL_SECONDS if self.decode.piece_seconds == "auto" else self.decode.piece_seconds
        whole = max(_USUAL_SECONDS, 2 * piece) if self.decode.max_seconds == "auto" else self.decode.max_seconds
        whole = min(whole, self.family.most_seconds)
        return whole, min(piece, whole)

    def _combine(self, batches: list[Decoded], corpus: Corpus, pieces: Pieces) -> EvaluationResult:
        texts, failures, sums = dict[int, str | Transcript](), list(pieces.failures), Counter[str]()
        for batch in sorted(batches, key=lambda batch: batch.index):
            texts.update(batch.hypotheses)
            failures += batch.failures
            sums.update(batch.sums)
        pieces_by_row: list[list[DecodedPiece]] = [[] for _ in range(len(corpus))]
        for piece, text in sorted(texts.items()):
            offset = pieces.corpus.utterances[piece].offset or 0.0
            pieces_by_row[pieces.owners[piece]].append(DecodedPiece(offset, float(pieces.corpus.seconds[piece]), text))
        transcripts = list(map(join_pieces, pieces_by_row))
        hypotheses = [transcript.text for transcript in transcripts]
        unreadable = {owner for piece, owner in enumerate(pieces.owners) if piece not in texts}
        unreadable |= set(range(len(corpus))) - set(pieces.owners)
        references, languages = [], []
        for utterance in corpus.utterances:
            references.append(utterance.target)
            languages.append(language_of(utterance, self.family))
        rows = [row for row in range(len(corpus)) if row not in unreadable]
        pairs = [(references[row], hypotheses[row]) for row in rows]
        rates = scoring.error_rates(pairs, self.decode.normalize, [languages[row] for row in rows])
        scores = {name: rounded(value) for name, value in {**totals.means(sums, self.family.metrics), **rates}.items()}
        spoken = [hypothesis for reference, hypothesis in pairs if scoring.normalize(reference, "basic")]
        empty = spoken.count("") / max(len(spoken), 1)
        return EvaluationResult(
            hypotheses, transcripts, languages, failures, frozenset(unreadable), scores, self.decode, empty
        )


def score_sets(
    evaluator: Evaluator,
    model: nn.Module,
    sets: Mapping[str, Corpus],
    should_stop: Callable[[], object],
    reporter: Reporter,
    event: str,
    step: int,
    **more_fields: object,
) -> dict[str, EvaluationResult]:
    """Nothing is reported until all sets are done, so that an interrupted validation can be repeated whole."""
    results = {name: evaluator.run(model, corpus, should_stop) for name, corpus in sets.items()}
    is_test = event in ("test", "base")
    for name, result in results.items():
        if len(result.unreadable) > min(evaluator.data.max_unreadable, len(result.hypotheses) - 1):
            raise UserError(
                f"{len(result.unreadable):,} of the {len(result.hypotheses):,} utterances of the "
                f'{"test" if is_test else "valid"} set "{name}" could not be read, which is all or more than '
                f"data.max_unreadable. The last: {result.failures[-1]}"
            )
    for name, result in results.items():
        for failure in result.failures:
            reporter.warn(failure if is_test else f"Left out of this validation: {failure}")
        if is_test and result.failures:  # people quote a test score, so it is whole or there is none
            reporter.warn(f'The test set "{name}" gets no score. Mend its audio, and run `accel-asr evaluate` on it.')
            continue
        identity = {"digest": sets[name].digest[:_DIGEST_LENGTH], "scoring": scoring.VERSION} if is_test else {}
        reporter.event(event, step, {"set": name, **result.fields, **identity, **more_fields})
        if event in ("valid", "test"):
            reporter.hypotheses(event, name, partial(result.rows, sets[name], step))
    return results


@dataclass(frozen=True)
class Validator:
    evaluator: Evaluator
    engine: Engine
    sets: Mapping[str, Corpus]
    reporter: Reporter
    test_evaluator: Evaluator
    test_sets: Mapping[str, Corpus]

    def _scores(self, step: int, should_stop: Callable[[], object]) -> Scores | None:
        """Of the first set. None after a stop."""
        if not self.sets:
            return {}
        try:
            with self.engine.whole_model() as model:
                results = score_sets(self.evaluator, model, self.sets, should_stop, self.reporter, "valid", step)
        except InterruptedByStop:
            return None
        return next(iter(results.values())).scores

    def validate(self, state: State, should_stop: Callable[[], object]) -> None:
        """After a stop, the validation stays due."""
        if (scores := self._scores(state.step, should_stop)) is not None:
            state.scores, state.validation_due = scores, False
            state.history += [Validation(step=state.step, scores=scores)] if scores else []

    def validate_first(self, state: State, should_stop: Callable[[], object]) -> bool:
        """Scores the base on the validation and the test sets. It is not ranked. False after a stop."""
        if (scores := self._scores(0, should_stop)) is None:
            return False
        state.first_scores = scores
        if self.test_sets:
            self.reporter.say("Scoring the base on the test data, to compare the result with.")
            try:
                with self.engine.whole_model() as model:
                    score_sets(self.test_evaluator, model, self.test_sets, should_stop, self.reporter, "base", 0)
            except InterruptedByStop:
                return False
        return True
