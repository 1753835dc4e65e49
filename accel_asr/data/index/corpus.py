"""A corpus: utterances with their lengths. Those of indexes stay on disk until they are asked for."""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.lengths import lengths_of
from accel_asr.data.audio.quirks import DESCRIPTIONS, Quirk
from accel_asr.data.index.manifest_index import Flag, Index, isin_sorted
from accel_asr.data.manifests.cues import CUES, PREVIOUS
from accel_asr.data.manifests.reading import CUES_STAMP
from accel_asr.data.utterance import DataError, Utterance
from accel_asr.utils.text import format_list

_SAMPLE = 100_000

Numbers = NDArray[np.integer[Any]]


class Rows(Sequence[Utterance]):
    """Some rows of some indexes. `numbers` counts through all of them, and rises."""

    def __init__(self, indexes: Sequence[Index], numbers: Numbers | None = None) -> None:
        self.indexes, self.numbers = indexes, numbers
        self.starts = [0, *itertools.accumulate(map(len, indexes))]

    def __len__(self) -> int:
        return self.starts[-1] if self.numbers is None else len(self.numbers)

    @overload
    def __getitem__(self, row: int) -> Utterance: ...

    @overload
    def __getitem__(self, row: slice) -> list[Utterance]: ...

    def __getitem__(self, row: int | slice) -> Utterance | list[Utterance]:
        if isinstance(row, slice):
            return [self[one] for one in range(len(self))[row]]
        number = range(len(self))[row] if self.numbers is None else self.numbers.item(row)
        which = bisect.bisect(self.starts, number) - 1
        return self.indexes[which].row(number - self.starts[which])

    def take(self, rows: Numbers) -> "Rows":
        return Rows(self.indexes, rows if self.numbers is None else self.numbers[rows])

    @property
    def bounds(self) -> list[int]:
        """Where each index's rows start, and where the last one's end."""
        if self.numbers is None:
            return self.starts
        return np.searchsorted(self.numbers, np.array(self.starts, self.numbers.dtype)).tolist()

    def column(self, name: str) -> NDArray[Any]:
        pieces = []
        for index, start, (first, end) in zip(self.indexes, self.starts, itertools.pairwise(self.bounds), strict=False):
            is_whole = self.numbers is None or end - first == len(index)
            pieces.append(index.columns[name][slice(None) if is_whole else self.numbers[first:end] - start])  # type: ignore[index]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def sizes(self) -> NDArray[np.uint64]:
        """The bytes of each row, most of which are its transcript's."""
        numbers = np.arange(len(self)) if self.numbers is None else self.numbers.astype(np.int64)
        is_first = np.isin(numbers, self.starts)
        starts = Rows(self.indexes, numbers[~is_first] - 1).column("end")
        sizes = self.column("end").copy()
        sizes[~is_first] -= starts
        return sizes

    def representative_rows(self) -> list[Utterance]:
        return [index.row(row) for index in self.indexes for row in index.about.witnesses]

    def shared_with(self, other: "Rows") -> Numbers:
        """The rows whose audio is also one of the other's. It takes less if those are the fewer."""
        return np.flatnonzero(isin_sorted(self.column("audio"), np.unique(other.column("audio"))))

    @property
    def _extra(self) -> list[str]:
        return list(dict.fromkeys(name for index in self.indexes for name in index.about.extra))

    @property
    def has_cues(self) -> bool:
        return CUES in self._extra

    @property
    def joins_cues(self) -> bool:
        """Whether reading joined cues into windows. Those that `check --clean` writes were joined before."""
        return self.has_cues and any(CUES_STAMP in index.about.stamps for index in self.indexes)

    @property
    def uncovered_seconds(self) -> float:
        """Of speech between cues or under an empty transcript, in the whole of the manifests."""
        return sum(index.about.uncovered_seconds for index in self.indexes)

    @property
    def audio_digest(self) -> str:
        """Changes when audio is replaced, which `Corpus.digest` sees only if its length changes too."""
        fingerprints = self.column("fingerprint")
        return hashlib.sha256(fingerprints[fingerprints != 0].tobytes()).hexdigest()

    @property
    def all_zeros(self) -> NDArray[np.bool_]:
        """Which rows have a transcript, though their samples are all zero."""
        return (self.column("quirks") & Quirk.SILENT > 0) & (self.column("flags") & Flag.EMPTY == 0)

    def remarks(self) -> Iterator[str]:
        flags, quirks = self.column("flags"), self.column("quirks")
        for quirk, description in DESCRIPTIONS.items():
            if len(found := np.flatnonzero(self.all_zeros if quirk is Quirk.SILENT else quirks & quirk)):
                yield f"{len(found):,} {description}, such as {self[int(found[0])].place}"
        if mixed := np.count_nonzero((flags & Flag.MIXED > 0) & (quirks & Quirk.CHANNELS_CANCEL == 0)):
            about = "" if self.column("rate").all() else " or more"
            yield f'{mixed:,}{about} with several channels, which are mixed; "channel" in the manifest picks one'
        if empty := np.count_nonzero(flags & (Flag.EMPTY | Flag.EMPTY_OVER_SPEECH) == Flag.EMPTY):
            yield f"{empty:,} with an empty transcript, which stands for silence"
        if self.joins_cues:
            yield "cues are joined into windows; see data.join"
        if self.uncovered_seconds:
            yield f"{self.uncovered_seconds:,.1f} s of speech that no text covers; `accel-asr check` gives the places"
        if extra := [name for name in self._extra if name not in (CUES, PREVIOUS)]:
            yield f"fields that the trainer does not read, and only passes to the model's family: {format_list(extra, 8)}"
        if len(wrong := np.flatnonzero(flags & Flag.MISDECLARED)):
            first = self[int(wrong[0])].place
            yield f'{len(wrong):,} whose "duration" is not the file\'s, such as {first}: used whole; "offset" cuts'


@dataclass(frozen=True)
class Corpus:
    utterances: Sequence[Utterance]
    seconds: NDArray[np.float64]

    @classmethod
    def of(cls, rows: Rows) -> "Corpus":
        return cls(rows, rows.column("seconds"))

    @classmethod
    def measured(cls, utterances: Sequence[Utterance]) -> "Corpus":
        """Without an index. The first bad file is an error."""
        lengths = lengths_of(utterances, trust=False, limit=False)
        for length in lengths:
            if not isinstance(length, AudioInfo):
                raise DataError(length)
        return cls(utterances, np.array([length.seconds for length in lengths if isinstance(length, AudioInfo)]))

    def __len__(self) -> int:
        return len(self.utterances)

    def __iter__(self) -> Iterator[tuple[Utterance, float]]:
        return zip(self.utterances, map(float, self.seconds), strict=True)

    def sample(self) -> Sequence[Utterance]:
        """All utterances of a small corpus. Of a large one, an even sample that has every character and language."""
        if len(self) <= _SAMPLE or not isinstance(self.utterances, Rows):
            return list(self.utterances)
        return [*self.utterances[:: len(self) // _SAMPLE + 1], *self.utterances.representative_rows()]

    @cached_property
    def digest(self) -> str:
        """Changes with what is trained on, and not with where the files lie or how the manifest was saved."""
        digest = hashlib.sha256(self.seconds.astype("<f8").tobytes())
        for one in self.utterances:
            digest.update(digested(one))
        return digest.hexdigest()


def digested(one: Utterance) -> bytes:
    """What a digest takes from a row. Checkpoints hold digests, so this is part of their format."""
    language = None if one.language == one.extra.get("text_language") else one.language
    return json.dumps([one.key, one.target, one.offset, one.channel, language, one.extra]).encode()
