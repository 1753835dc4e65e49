"""A corpus: utterances with their measured lengths."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from accel_asr.data import audio
from accel_asr.data.manifest import Utterance

_MEASURING_THREADS = 8
_MEASURING_CHUNK = 500

Index = NDArray[np.float64]  # (utterances, 3): seconds, sample rate, channels


@dataclass(frozen=True)
class Corpus:
    utterances: Sequence[Utterance]
    index: Index

    def __len__(self) -> int:
        return len(self.utterances)

    def __iter__(self) -> Iterator[tuple[Utterance, float]]:
        return zip(self.utterances, self.seconds.tolist(), strict=True)

    @property
    def seconds(self) -> NDArray[np.float64]:
        return self.index[:, 0]

    def take(self, rows: Sequence[int]) -> "Corpus":
        return Corpus([self.utterances[row] for row in rows], self.index[list(rows)])

    @cached_property
    def digest(self) -> str:
        """Changes with what is trained on, and not with where the files lie or how the manifest was saved."""
        digest = hashlib.sha256(self.seconds.astype("<f8").tobytes())
        for one in self.utterances:
            digest.update(json.dumps([one.key, one.target, one.offset, one.channel, one.language, one.extra]).encode())
        return digest.hexdigest()

    def hold_out(self, share: float) -> tuple["Corpus", "Corpus"]:
        """The rest, and that share of the utterances. Their keys decide, so the order of the rows does not."""
        rows = sorted(range(len(self)), key=lambda row: hashlib.sha256(self.utterances[row].key.encode()).digest())
        count = max(1, round(share * len(self)))
        return self.take(sorted(rows[count:])), self.take(sorted(rows[:count]))


def index_name(utterances: Sequence[Utterance]) -> str:
    """Names the measurements of these rows at these paths, so that they can be kept."""
    digest = hashlib.sha256()
    for one in utterances:
        digest.update(repr((str(one.root), one.source, one.offset, one.duration, one.channel)).encode())
    return digest.hexdigest()[:32]


def measure_all(utterances: Sequence[Utterance]) -> Index:
    """Read every header, in threads, since network disks are slow to open files. The first bad file is an error."""
    chunks = [utterances[start : start + _MEASURING_CHUNK] for start in range(0, len(utterances), _MEASURING_CHUNK)]
    with ThreadPoolExecutor(_MEASURING_THREADS) as pool:
        return np.concatenate(list(pool.map(_measure_chunk, chunks)))


def _measure_chunk(utterances: Sequence[Utterance]) -> Index:
    return np.array([audio.measure(utterance) for utterance in utterances], dtype=np.float64)
