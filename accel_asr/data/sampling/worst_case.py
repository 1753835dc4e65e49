"""The micro-batches of a plan that are likely to need the most memory."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accel_asr.data.index.corpus import Corpus, Rows
from accel_asr.data.sampling.plan import AT_ONCE, BUCKETS, BatchPlan, buckets_of
from accel_asr.data.utterance import Utterance

_ROW_BITS = 32


@dataclass(frozen=True)
class WorstCaseBatch:
    """A full micro-batch of one bucket: its longest transcript, and an ordinary one in every other row."""

    rows: int
    seconds: float  # of the bucket's longest audio
    longest_transcript: Utterance
    ordinary: Utterance

    @property
    def utterances(self) -> list[Utterance]:
        return [self.longest_transcript, *[self.ordinary] * (self.rows - 1)]

    def __str__(self) -> str:
        return (
            f"{self.rows:,} x {self.seconds:.1f} s, with up to {len(self.longest_transcript.target):,} characters "
            f"as in {self.longest_transcript.place}"
        )


class WorstCaseBatches:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    @cached_property
    def _texts(self) -> dict[int, tuple[Utterance, Utterance]]:
        """Each bucket's longest_transcript row and an ordinary one. This goes through the whole corpus."""
        corpus, rows = self._corpus, self._corpus.utterances
        assert isinstance(rows, Rows)
        largest, ordinary = np.zeros(BUCKETS, np.int64), np.full(BUCKETS, -1)
        for start in range(0, len(corpus), AT_ONCE):
            numbers = np.arange(start, min(start + AT_ONCE, len(corpus)))
            buckets = buckets_of(corpus.seconds[numbers])
            np.maximum.at(largest, buckets, rows.take(numbers).sizes().astype(np.int64) << _ROW_BITS | numbers)
            ordinary[buckets] = numbers
        return {
            bucket: (rows[largest.item(bucket) % (1 << _ROW_BITS)], rows[ordinary.item(bucket)])
            for bucket in np.flatnonzero(ordinary >= 0).tolist()
        }

    def cases(self, plan: BatchPlan) -> list[WorstCaseBatch]:
        """Up to three: the one with the most audio, with the longest, and with the most padded text."""
        cases = [
            WorstCaseBatch(plan.most_rows.item(bucket), plan.longest.item(bucket), *texts)
            for bucket, texts in self._texts.items()
            if plan.most_rows[bucket]
        ]
        worst = [
            max(cases, key=lambda case: case.rows * case.seconds),
            cases[-1],
            max(cases, key=lambda case: case.rows * len(case.longest_transcript.target)),
        ]
        return list({id(case): case for case in worst}.values())
