"""Finds the micro-batches of a batch plan that are likely to need the most memory.

A micro-batch is the rows (utterances) of one forward pass, and the batch plan says which rows each one has. Before
training starts, the memory probe and the compiler's warm-up run micro-batches of the sizes found here. The candidates
are one full micro-batch for each bucket, which is a narrow range of lengths.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.rows import Rows
from accel_asr.data.sampling.buckets import BUCKET_COUNT, CHUNK_ROWS, find_buckets
from accel_asr.data.sampling.plan import BatchPlan
from accel_asr.data.utterance import Utterance

_ROW_BITS = 32  # these bits hold the position of any row
_NO_ROW = -1


@dataclass(frozen=True)
class WorstCaseBatch:
    """A full micro-batch of one bucket. One row has the bucket's longest transcript, and the rest an ordinary one.

    One long transcript is enough to set the size of the tensors, because all rows are padded to it.
    """

    rows: int
    seconds: float  # the length of the bucket's longest audio
    longest_transcript: Utterance
    ordinary: Utterance  # an arbitrary utterance of the bucket

    @property
    def utterances(self) -> list[Utterance]:
        return [self.longest_transcript] + [self.ordinary] * (self.rows - 1)

    def __str__(self) -> str:
        return (
            f"{self.rows:,} x {self.seconds:.1f} s, with up to {len(self.longest_transcript.target):,} characters "
            f"as in {self.longest_transcript.place}"
        )


class WorstCaseBatches:
    """Finds the worst cases of any plan for one corpus. It scans the corpus once, when the first plan is given."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def cases(self, plan: BatchPlan) -> list[WorstCaseBatch]:
        """Returns up to four micro-batches.

        They have the most audio, the longest audio, the most padded text, and the most frames times labels. A
        transducer's lattice has that last size, and so has a decoder's attention to the audio.
        """
        candidates = [
            WorstCaseBatch(plan.max_rows.item(bucket), plan.longest_seconds.item(bucket), longest_transcript, ordinary)
            for bucket, (longest_transcript, ordinary) in self._utterances_by_bucket.items()
            if plan.max_rows[bucket]  # it is 0 if no micro-batch has its longest row in this bucket
        ]
        most_audio = max(candidates, key=lambda case: case.rows * case.seconds)
        longest_audio = candidates[-1]  # the buckets are in ascending order of length
        most_text = max(candidates, key=lambda case: case.rows * len(case.longest_transcript.target))
        most_pairs = max(candidates, key=lambda case: case.rows * case.seconds * len(case.longest_transcript.target))
        distinct = {id(case): case for case in (most_audio, longest_audio, most_text, most_pairs)}  # one may win twice
        return list(distinct.values())

    @cached_property
    def _utterances_by_bucket(self) -> dict[int, tuple[Utterance, Utterance]]:
        """For each bucket in ascending order, the utterance with its longest transcript and an ordinary one.

        The index (the parsed manifest on disk) knows how many bytes it stores for each row, and most of them are the
        transcript. That size stands in for the transcript's length, so that only the chosen rows have to be read.
        """
        corpus = self._corpus
        rows = corpus.utterances
        assert isinstance(rows, Rows)
        # The high bits hold a row's size and the low bits its position, so one maximum also tells which row it is.
        largest = np.zeros(BUCKET_COUNT, np.int64)
        ordinary_rows = np.full(BUCKET_COUNT, _NO_ROW)
        for start in range(0, len(corpus), CHUNK_ROWS):
            positions = np.arange(start, min(start + CHUNK_ROWS, len(corpus)))
            buckets = find_buckets(corpus.seconds[positions])
            sizes = rows.take(positions).byte_sizes().astype(np.int64)
            np.maximum.at(largest, buckets, (sizes << _ROW_BITS) | positions)
            ordinary_rows[buckets] = positions  # the last row of each bucket remains
        largest_rows = largest % (1 << _ROW_BITS)
        return {
            bucket: (rows[largest_rows.item(bucket)], rows[ordinary_rows.item(bucket)])
            for bucket in np.flatnonzero(ordinary_rows != _NO_ROW).tolist()
        }
