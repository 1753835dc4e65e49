"""Computes and searches the 64-bit hashes by which an index (a parsed manifest) compares keys, files and audio."""

import hashlib
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_asr.utils.parallel import chunk_ranges, parallel_map

Hashes = NDArray[np.uint64]

HASH_BYTES = 8
SPREADING_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # a large odd number, which spreads small numbers over 64 bits

_ROWS_PER_TASK = 500


def hash_of(text: str) -> int:
    """Returns a 64-bit hash of the text.

    It must not change. `data.hold_out` chooses validation rows in the order of these hashes, so with another hash a
    resumed run would hold out other rows.
    """
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:HASH_BYTES])


def hash_in_parallel(hash_row: Callable[[int], int], rows: NDArray[np.integer[Any]]) -> Hashes:
    """Returns `hash_row(row)` for each position in `rows`, computed in several processes."""

    def hash_chunk(chunk: range) -> list[int]:
        return [hash_row(row) for row in rows[chunk.start : chunk.stop].tolist()]

    with closing(parallel_map(hash_chunk, chunk_ranges(len(rows), _ROWS_PER_TASK))) as chunks:
        return np.array([value for chunk in chunks for value in chunk], np.uint64)


def repeated_values(values: Hashes) -> Hashes:
    """Returns the values that occur more than once, sorted and each once."""
    ordered = np.sort(values)
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])


def find_sorted(values: Hashes, sorted_values: Hashes) -> NDArray[np.intp]:
    """Returns the position of each value in `sorted_values`, which must not be empty.

    A value that is not there gets a valid position too, so the caller must compare it with the value at that position.
    """
    # Without the last element, a value above all others gets the last position, and not one past the end.
    return np.searchsorted(sorted_values[:-1], values)


def isin_sorted(values: Hashes, sorted_values: Hashes) -> NDArray[np.bool_]:
    """Returns a mask of the values that are in `sorted_values`. Unlike `np.isin`, it does not sort `values`."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return sorted_values[find_sorted(values, sorted_values)] == values


def isin_nonzero(values: Hashes, others: Hashes) -> NDArray[np.bool_]:
    """Returns a mask of the values that are also in `others`. The value 0 means "unknown", and matches nothing."""
    return isin_sorted(values, np.unique(others)) & (values != 0)
