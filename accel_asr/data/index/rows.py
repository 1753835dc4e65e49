"""`Rows`, a list of utterances that stay in their indexes on disk until one is asked for.

An index is the parsed form of one manifest. Besides the utterances (its rows), it has columns: arrays with one fact
about each row, such as its length. `manifest_index.py` lists them. A cue is a piece of a transcript with a start and an
end time, such as one subtitle.
"""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio.quirks import DESCRIPTIONS, Quirk
from accel_asr.data.index.hashes import isin_sorted
from accel_asr.data.index.manifest_index import Flag, Index
from accel_asr.data.manifests.cues import CUES, PREVIOUS_CUES
from accel_asr.data.manifests.reading import CUES_STAMP
from accel_asr.data.utterance import Utterance
from accel_asr.utils.text import format_list

RowNumbers = NDArray[np.integer[Any]]  # positions of rows, counted from 0

_CUE_FIELDS = (CUES, PREVIOUS_CUES)  # these are kept among the extra fields, but the trainer does read them
_MAX_LISTED_FIELDS = 8


class Rows(Sequence[Utterance]):
    """All rows of several indexes, one index after another, or a subset of those rows.

    `global_rows` selects the subset, and must be in ascending order. A global row counts through all of the indexes:
    if the first index has 100 rows, then global row 102 is row 2 of the second. Wherever a method takes or returns a
    row, it means a position in this sequence, and not a global row.
    """

    def __init__(self, indexes: Sequence[Index], global_rows: RowNumbers | None = None) -> None:
        self.indexes = indexes
        self.global_rows = global_rows
        # The global row at which each index starts, followed by the total.
        self._index_starts = [0, *itertools.accumulate(map(len, indexes))]

    def __len__(self) -> int:
        return self._index_starts[-1] if self.global_rows is None else len(self.global_rows)

    @overload
    def __getitem__(self, row: int) -> Utterance: ...

    @overload
    def __getitem__(self, row: slice) -> list[Utterance]: ...

    def __getitem__(self, row: int | slice) -> Utterance | list[Utterance]:
        # Indexing a range resolves negative positions, and raises IndexError past the end.
        if isinstance(row, slice):
            return [self[position] for position in range(len(self))[row]]
        global_row = range(len(self))[row] if self.global_rows is None else self.global_rows.item(row)
        which_index = bisect.bisect(self._index_starts, global_row) - 1
        return self.indexes[which_index].row(global_row - self._index_starts[which_index])

    def take(self, rows: RowNumbers) -> "Rows":
        """Returns the subset at these positions, which must be in ascending order."""
        return Rows(self.indexes, rows if self.global_rows is None else self.global_rows[rows])

    @property
    def bounds(self) -> list[int]:
        """The position at which each index's rows start, followed by where the last one's end."""
        if self.global_rows is None:
            return self._index_starts
        # With another dtype, NumPy would convert the whole of `global_rows` first.
        return np.searchsorted(self.global_rows, np.array(self._index_starts, self.global_rows.dtype)).tolist()

    def column(self, name: str) -> NDArray[Any]:
        """Returns the value of one column for each row. The result may be the index's own read-only array."""
        pieces = []
        for which_index, (first, end) in enumerate(itertools.pairwise(self.bounds)):
            values = self.indexes[which_index].columns[name]
            # If all rows of this index are selected, its array is used without a copy.
            if self.global_rows is not None and end - first != len(values):
                values = values[self.global_rows[first:end] - self._index_starts[which_index]]
            pieces.append(values)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def has_flag(self, flag: Flag) -> NDArray[np.bool_]:
        """Returns a mask of the rows that have the flag."""
        return (self.column("flags") & flag.value) > 0

    def byte_sizes(self) -> NDArray[np.uint64]:
        """Returns the number of bytes that each row takes in its index. Most of them are its transcript."""
        global_rows = np.arange(len(self)) if self.global_rows is None else self.global_rows.astype(np.int64)
        # The "end" column says where each row's bytes end. A row starts where the one before it in the index ends,
        # whether or not that one is in the subset. The first row of each index starts at 0.
        has_previous = ~np.isin(global_rows, self._index_starts)
        previous_rows = Rows(self.indexes, global_rows[has_previous] - 1)
        sizes = self.column("end").copy()
        sizes[has_previous] -= previous_rows.column("end")
        return sizes

    def representative_rows(self) -> list[Utterance]:
        """Returns utterances that together have every character and language. They may lie outside the subset."""
        return [index.row(row) for index in self.indexes for row in index.about.representative_rows]

    def shared_with(self, other: "Rows") -> RowNumbers:
        """Returns the rows that have the same file, offset and channel as a row of `other`.

        It is faster if `other` is the smaller set. To find partial overlaps and copies too, use `overlap.shared_audio`.
        """
        # The "audio" column is a hash of the file, the offset and the channel.
        return np.flatnonzero(isin_sorted(self.column("audio"), np.unique(other.column("audio"))))

    @property
    def has_cues(self) -> bool:
        """Whether any row of the indexes has cues, even a row outside the subset."""
        return CUES in self._extra_fields

    @property
    def joins_cues(self) -> bool:
        """Whether rows were made by joining subtitle cues while the manifests were read.

        This is false for a manifest that `check --clean` wrote. Its rows have cues, but were joined earlier.
        """
        return self.has_cues and any(CUES_STAMP in index.about.stamps for index in self.indexes)

    @property
    def uncovered_seconds(self) -> float:
        """The seconds of speech between cues or under an empty transcript, in the whole indexes and not the subset."""
        return sum(index.about.uncovered_seconds for index in self.indexes)

    @property
    def audio_digest(self) -> str:
        """A hash that changes when audio is replaced. `Corpus.digest` changes only if the new audio has another length.

        Checkpoints store it. It covers only the first rows of each manifest, because only those have a fingerprint (a
        quick hash of their audio).
        """
        fingerprints = self.column("fingerprint")
        return hashlib.sha256(fingerprints[fingerprints != 0].tobytes()).hexdigest()

    @property
    def all_zeros(self) -> NDArray[np.bool_]:
        """A mask of the rows that have a transcript, although their samples are all zero."""
        return self._has_quirk(Quirk.SILENT) & ~self.has_flag(Flag.EMPTY)

    def remarks(self) -> Iterator[str]:
        """Yields a line for the user about each unusual thing in these rows, such as "3 with several channels, ..."."""
        for quirk, description in DESCRIPTIONS.items():
            # Silence is unusual only in a row that has a transcript.
            affected = np.flatnonzero(self.all_zeros if quirk is Quirk.SILENT else self._has_quirk(quirk))
            if len(affected):
                yield f"{len(affected):,} {description}, such as {self[int(affected[0])].place}"

        # Rows whose channels cancel each other out already got a line of their own above.
        mixed = np.count_nonzero(self.has_flag(Flag.MIXED) & ~self._has_quirk(Quirk.CHANNELS_CANCEL))
        if mixed:
            were_all_files_opened = self.column("rate").all()  # the sample rate is 0 for a file that was not opened
            count = f"{mixed:,}" if were_all_files_opened else f"{mixed:,} or more"
            yield f'{count} with several channels, which are mixed; "channel" in the manifest picks one'

        # An empty transcript over speech is not taken for silence. That speech is in `uncovered_seconds`.
        empty = np.count_nonzero(self.has_flag(Flag.EMPTY) & ~self.has_flag(Flag.EMPTY_OVER_SPEECH))
        if empty:
            yield f"{empty:,} with an empty transcript, which is taken to mean silence"
        if self.joins_cues:
            yield "cues are joined into windows; see data.join"
        if self.uncovered_seconds:
            yield f"{self.uncovered_seconds:,.1f} s of speech that no text covers; `accel-asr check` gives the places"

        unread_fields = [name for name in self._extra_fields if name not in _CUE_FIELDS]
        if unread_fields:
            names = format_list(unread_fields, _MAX_LISTED_FIELDS)
            yield f"fields that the trainer does not read, and only passes to the model's family: {names}"

        misdeclared = np.flatnonzero(self.has_flag(Flag.MISDECLARED))
        if len(misdeclared):
            place = self[int(misdeclared[0])].place
            yield (
                f'{len(misdeclared):,} whose "duration" is not the file\'s, such as {place}; '
                'the whole file is used, unless the row also has an "offset"'
            )

    def _has_quirk(self, quirk: Quirk) -> NDArray[np.bool_]:
        return (self.column("quirks") & quirk.value) > 0

    @property
    def _extra_fields(self) -> list[str]:
        """The names of all fields in any row's `Utterance.extra`."""
        return list(dict.fromkeys(name for index in self.indexes for name in index.about.extra))
