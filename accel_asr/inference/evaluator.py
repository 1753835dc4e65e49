"""Decodes a set of utterances on all ranks, and scores it.

Each utterance is decoded once, and the result does not depend on which rank decoded it.
A row is one utterance of the set. A row that is too long for the model is cut into pieces at its pauses, and the texts
of the pieces are joined again before scoring.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from accel_asr import scoring
from accel_asr.checkpoint.state import Scores
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Batches, ScoringBatches
from accel_asr.data.sampling.loader import build_loader, iterating, largest_batch_bytes, worker_count
from accel_asr.data.sampling.long_audio import Pieces
from accel_asr.data.sampling.plan import BatchBudget, BatchPlan
from accel_asr.data.utterance import Utterance
from accel_asr.engine import launcher
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import TooLargeToDecode, UserError
from accel_asr.inference.batch_decoding import BatchDecoder, DecodedBatch, Task
from accel_asr.inference.joining import DecodedPiece, join_pieces
from accel_asr.inference.loss_sums import means_from_sums
from accel_asr.job import DataSection, DecodeSection
from accel_asr.models.biasing.options import biasing_keys
from accel_asr.models.family import Family
from accel_asr.models.transcript import Transcript
from accel_asr.reporting.reporter import round_for_json
from accel_asr.run_dir.hypotheses import Hypothesis
from accel_asr.utils.terminal import Progress

SetKind = Literal["valid", "test"]

# The value of `decode.piece_seconds = "auto"` for a pretrained model. A trained model's job already holds a number.
_DEFAULT_PIECE_SECONDS = 30.0
_MIN_AUTO_WHOLE_SECONDS = 30.0  # `decode.max_seconds = "auto"` is never lower than this
_MIN_BATCHES_PER_WORKER = 4  # a loader worker that got fewer would not repay the time that it takes to start


class InterruptedByStop(Exception):
    """All ranks agreed to give up decoding, because the run was told to stop."""


def never_stop() -> bool:
    return False


def language_of(utterance: Utterance, family: Family) -> str | None:
    """Returns the language that a row is scored in: its own, or else the job's `model.language`."""
    return utterance.language or getattr(family.options, "language", None)


@dataclass(frozen=True)
class EvaluationResult:
    """The transcripts and the scores of one set. The lists have an entry for each row of the corpus."""

    corpus: Corpus
    transcripts: list[Transcript]  # empty for audio that could not be read
    languages: list[str | None]  # each row's language, which the text normaliser was given for scoring
    unreadable: frozenset[int]  # the rows whose audio could not be read, which the scores leave out
    failures: list[str]  # a message for each failure to read
    scores: Scores
    decode: DecodeSection  # the settings that were used
    empty_share: float  # the share of empty hypotheses, among the rows whose reference has words

    @property
    def hypotheses(self) -> list[str]:
        return [transcript.text for transcript in self.transcripts]

    @property
    def fields(self) -> dict[str, Any]:
        """The scores and how they were made, as `metrics.jsonl` and `evaluate --json` give them."""
        fields: dict[str, Any] = {**self.scores, "utterances": len(self.corpus) - len(self.unreadable)}
        if self.unreadable:
            fields["unreadable"] = len(self.unreadable)
        fields["empty"] = round_for_json(self.empty_share)
        for style, share in scoring.style_shares(self.hypotheses).items():
            fields[style] = round_for_json(share)
        fields["decoder"] = "+".join([self.decode.method, *biasing_keys(self.decode)])
        fields["normalizer"] = self.decode.normalize
        return fields

    def count_errors(self, rate: str) -> list[int]:
        """Returns the number of errors in each readable row. `rate` is "wer", "cer" or "mer"."""
        return [
            scoring.errors_of(row.reference, row.hypothesis, self.decode.normalize, row.language)[rate][0]
            for row in self.hypothesis_rows(step=0)
        ]

    def hypothesis_rows(self, step: int) -> list[Hypothesis]:
        """Returns each readable row with its hypothesis, as a run stores them for its report."""
        return [
            Hypothesis.of(step, utterance, seconds, self.transcripts[row].text, self.languages[row])
            for row, (utterance, seconds) in enumerate(self.corpus)
            if row not in self.unreadable
        ]


@dataclass(frozen=True)
class Evaluator:
    """All ranks call each method together, and all get the whole result."""

    family: Family
    data: DataSection  # gives the size of a micro-batch, and the number of loader workers
    decode: DecodeSection
    ranks: Ranks
    with_loss: bool = True  # whether to compute the loss too, which takes another forward pass
    half_type: torch.dtype | None = None  # the type to autocast to, or None for fp32
    # True if the model is the one being trained. The training engine has then fixed its precision, so a micro-batch
    # that overflows fp16 is not decoded again in bf16, as it otherwise would be.
    in_training: bool = False
    task: Task = Task.DECODE

    def run(
        self,
        model: nn.Module,
        corpus: Corpus,
        should_stop: Callable[[], object] = never_stop,
        progress: Progress | None = None,
    ) -> EvaluationResult:
        """Decodes and scores the corpus. `progress` is advanced by the seconds of audio.

        `should_stop` may be a collective call, such as `StopMonitor.agreed_stop`, so every rank calls it equally often.
        Once it returns true, all ranks raise `InterruptedByStop`.

        If any rank runs out of memory on a single utterance, all ranks raise `TooLargeToDecode`. The training loop
        relies on that: it catches the error and saves a checkpoint, which needs every rank.
        """

        def raise_if_stopped() -> None:
            if should_stop():
                raise InterruptedByStop

        pieces = Pieces.cut(corpus, *self.length_limits(), raise_if_stopped)
        local_batches = []
        for decoded in self._decode_in_rounds(model, pieces, raise_if_stopped, progress):
            local_batches += decoded
        return self._score(self._gather(local_batches), corpus, pieces)

    def stream(
        self, model: nn.Module, corpus: Corpus, finished_rows: Collection[int], progress: Progress
    ) -> Generator[DecodedBatch, None, None]:
        """Yields each micro-batch as soon as it is decoded, and scores nothing. No row may need cutting.

        A micro-batch that has only `finished_rows` is skipped. The others are the same as if none were finished.
        """
        pieces = Pieces.cut(corpus, math.inf, math.inf)
        for decoded in self._decode_in_rounds(model, pieces, never_stop, progress, finished_rows):
            yield from self._gather(decoded)

    def _gather(self, local_batches: list[DecodedBatch]) -> list[DecodedBatch]:
        """Returns the micro-batches of all ranks. All ranks raise if an utterance did not fit in any one's memory."""
        batches = [batch for from_rank in self.ranks.all_gather(local_batches) for batch in from_rank]
        for batch in batches:
            if batch.oversized_utterance:
                raise TooLargeToDecode(
                    f"Out of memory while decoding {batch.oversized_utterance} on its own. Lower decode.max_seconds "
                    "and decode.piece_seconds, decode greedily, or free some of the device's memory."
                )
        return batches

    def run_sets(
        self, model: nn.Module, sets: Mapping[str, Corpus], kind: SetKind, should_stop: Callable[[], object]
    ) -> dict[str, EvaluationResult]:
        """Returns the result of each named set. It raises if too much of a set's audio could not be read."""
        results = {name: self.run(model, corpus, should_stop) for name, corpus in sets.items()}
        for name, result in results.items():
            unreadable = len(result.unreadable)
            if unreadable > self.data.max_unreadable or unreadable == len(result.corpus):
                raise UserError(
                    f'{unreadable:,} of the {len(result.corpus):,} utterances of the {kind} set "{name}" could not '
                    f"be read, which is all or more than data.max_unreadable. The last: {result.failures[-1]}"
                )
        return results

    def length_limits(self) -> tuple[float, float]:
        """Returns two lengths in seconds: the longest audio that is decoded whole, and the longest piece of cut audio.

        "auto" is a rule of thumb: audio is cut only if it is over twice as long as a piece, and over 30 s. For example,
        a model that was trained on up to 20 s decodes 35 s whole, and cuts 45 s into pieces of up to 20 s.
        """
        piece_seconds = self.decode.piece_seconds
        if piece_seconds == "auto":
            piece_seconds = _DEFAULT_PIECE_SECONDS
        whole_seconds = self.decode.max_seconds
        if whole_seconds == "auto":
            whole_seconds = max(_MIN_AUTO_WHOLE_SECONDS, 2 * piece_seconds)
        whole_seconds = min(whole_seconds, self.family.most_seconds)  # the model's own limit, such as Whisper's 30 s
        return whole_seconds, min(piece_seconds, whole_seconds)

    def _decode_in_rounds(
        self,
        model: nn.Module,
        pieces: Pieces,
        raise_if_stopped: Callable[[], object],
        progress: Progress | None,
        finished_rows: Collection[int] = (),
    ) -> Iterator[list[DecodedBatch]]:
        """Yields this rank's results, round by round. In each, all ranks check for a stop and decode a micro-batch."""
        ranks = self.ranks
        seconds = pieces.corpus.seconds
        # Some models pad a short row, so it takes as much memory as a longer one. Each row therefore counts for at
        # least this many seconds of the budget, which is the amount of audio that a micro-batch may hold.
        min_row_cost = self.family.least_decoded_seconds(self.decode)
        budget = BatchBudget.of(self.data, min_row_seconds=min_row_cost)
        plan = BatchPlan(seconds, budget)
        # Any one epoch of the plan holds each row once, so the choice of epoch 0 is arbitrary. The micro-batches are
        # sorted longest first, so that those of a round take about as long, and no rank waits long for another.
        planned_batches = sorted(plan.epoch(0), key=lambda batch: -seconds[batch.rows].max())
        planned_batches = [batch for batch in planned_batches if any(row not in finished_rows for row in batch.rows)]

        dataset = ScoringBatches(pieces, self.family) if self.with_loss else Batches(pieces.corpus, self.family)
        workers = worker_count(self.data, ranks.device, launcher.local_cores())
        loader = build_loader(
            dataset,
            lambda: planned_batches[ranks.rank :: ranks.world_size],
            min(workers, len(planned_batches) // _MIN_BATCHES_PER_WORKER),
            ranks.device,
            largest_batch_bytes(plan, self.family.sample_rate),
        )
        decoder = BatchDecoder(
            self.family,
            model,
            dataset,
            self.decode,
            ranks.device,
            self.half_type,
            self.with_loss,
            self.in_training,
            self.task,
        )
        has_failed = False
        with iterating(loader) as batches:
            for first_of_round in range(0, len(planned_batches), ranks.world_size):
                raise_if_stopped()
                # A rank that has failed decodes no more. It cannot leave the loop, since the other ranks would then
                # wait for it forever in `raise_if_stopped`. `_gather` raises the error on all ranks.
                batch = None if has_failed else next(batches, None)  # the last round may have none for this rank
                decoded = [] if batch is None else decoder.decode(batch)
                has_failed |= any(outcome.oversized_utterance for outcome in decoded)
                yield decoded
                if progress is not None:
                    of_round = planned_batches[first_of_round : first_of_round + ranks.world_size]
                    progress.advance(sum(seconds[planned.rows].sum() for planned in of_round))

    def _score(self, batches: Sequence[DecodedBatch], corpus: Corpus, pieces: Pieces) -> EvaluationResult:
        """Scores the micro-batches of all ranks. They hold pieces, so their row numbers index `pieces.corpus`."""
        hypotheses_by_piece: dict[int, str | Transcript] = {}
        failures = list(pieces.failures)
        loss_sums: Counter[str] = Counter()
        # A sum of floats depends on their order. Sorting makes that order the same on any number of ranks.
        for batch in sorted(batches, key=lambda batch: batch.index):
            hypotheses_by_piece.update(batch.hypotheses)
            failures += batch.failures
            loss_sums.update(batch.sums)
        transcripts = _join_by_row(hypotheses_by_piece, pieces, len(corpus))
        unreadable = _find_unreadable_rows(hypotheses_by_piece, pieces, len(corpus))

        languages = []
        scored_pairs = []  # the reference and the hypothesis of each readable row
        scored_languages = []
        for row, utterance in enumerate(corpus.utterances):
            languages.append(language_of(utterance, self.family))
            if row not in unreadable:
                scored_pairs.append((utterance.target, transcripts[row].text))
                scored_languages.append(languages[row])
        scores = means_from_sums(loss_sums, self.family.metrics)
        scores |= scoring.error_rates(scored_pairs, self.decode.normalize, scored_languages)
        return EvaluationResult(
            corpus=corpus,
            transcripts=transcripts,
            languages=languages,
            unreadable=unreadable,
            failures=failures,
            scores={name: round_for_json(value) for name, value in scores.items()},
            decode=self.decode,
            empty_share=_empty_hypothesis_share(scored_pairs),
        )


def _empty_hypothesis_share(pairs: Sequence[tuple[str, str]]) -> float:
    """Returns the share of empty hypotheses. A reference without words is left out, as an empty text matches it."""
    hypotheses = [hypothesis for reference, hypothesis in pairs if scoring.normalize(reference, "basic")]
    return hypotheses.count("") / max(len(hypotheses), 1)


def _join_by_row(hypotheses: Mapping[int, str | Transcript], pieces: Pieces, row_count: int) -> list[Transcript]:
    """Returns each row's transcript. `hypotheses` is keyed by piece, and `pieces.owners` gives each piece's row."""
    pieces_by_row: list[list[DecodedPiece]] = [[] for _ in range(row_count)]
    for piece in sorted(hypotheses):
        offset = pieces.corpus.utterances[piece].offset or 0.0
        seconds = float(pieces.corpus.seconds[piece])
        pieces_by_row[pieces.owners[piece]].append(DecodedPiece(offset, seconds, hypotheses[piece]))
    return [join_pieces(row_pieces) for row_pieces in pieces_by_row]


def _find_unreadable_rows(hypotheses: Mapping[int, object], pieces: Pieces, row_count: int) -> frozenset[int]:
    """Returns the rows that could not be cut into pieces, or of which some piece could not be read."""
    without_pieces = set(range(row_count)) - set(pieces.owners)
    with_missing_piece = {row for piece, row in enumerate(pieces.owners) if piece not in hypotheses}
    return frozenset(without_pieces | with_missing_piece)
