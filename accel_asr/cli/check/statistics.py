"""Measures the usable rows of one set for `check`, and formats the figures with a histogram of the lengths."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import Rows
from accel_asr.reporting.formatting import format_corpus_size
from accel_asr.utils.text import format_count

_BIN_STARTS = (0, 1, 2, 5, 10, 15, 20, 30, 60)  # in seconds. The last bin has no end.
_MAX_BAR_WIDTH = 30
# A remark with one of these phrases is not printed, since the report gives both figures in lines of their own.
_REDUNDANT_REMARK = re.compile("empty transcript|no text covers")


@dataclass(frozen=True)
class LengthBin:
    """One bar of the histogram. It ends where the next one starts."""

    from_seconds: int
    utterances: int


@dataclass(frozen=True)
class SetStatistics:
    """The figures of one set. The names of the fields are also those in the output of `check --json`."""

    utterances: int
    seconds: float
    empty_transcripts: int
    speakers: int  # 0 if the manifest names none
    sample_rates: dict[str, int]  # the number of utterances at each rate
    lengths: list[LengthBin]
    remarks: list[str]  # on how the rows are read, such as that their channels are mixed


def measure_set(rows: Rows) -> SetStatistics:
    seconds = rows.column("seconds")
    rates, rate_counts = np.unique(rows.column("rate"), return_counts=True)
    # A row belongs to the last bin that starts at or below its length, so both 2.0 s and 4.9 s go to "2 to 5 s".
    bin_of_row = np.searchsorted(_BIN_STARTS, seconds, "right") - 1
    bin_counts = np.bincount(bin_of_row, minlength=len(_BIN_STARTS))
    return SetStatistics(
        utterances=len(rows),
        seconds=round(float(seconds.sum()), 3),
        empty_transcripts=int(np.count_nonzero(rows.has_flag(Flag.EMPTY))),
        speakers=int(np.count_nonzero(np.unique(rows.column("speaker")))),  # a row with no speaker has the id 0
        sample_rates={str(rate): count for rate, count in zip(rates.tolist(), rate_counts.tolist(), strict=True)},
        lengths=[LengthBin(start, count) for start, count in zip(_BIN_STARTS, bin_counts.tolist(), strict=True)],
        remarks=list(rows.remarks()),
    )


def format_set(name: str, statistics: SetStatistics) -> Iterator[str]:
    """Yields the lines that describe one set."""
    yield f"{name}: {format_corpus_size(statistics.utterances, statistics.seconds)} usable"
    if statistics.utterances == 0:
        return
    speakers = f"; {format_count(statistics.speakers, 'speaker')}" if statistics.speakers else ""
    yield f"  {format_count(statistics.empty_transcripts, 'empty transcript')}{speakers}"
    yield "  sample rates: " + ", ".join(f"{count:,} at {rate} Hz" for rate, count in statistics.sample_rates.items())
    for remark in statistics.remarks:
        if not _REDUNDANT_REMARK.search(remark):
            yield f"  {remark}"
    yield from _format_histogram(statistics.lengths)


def _format_histogram(bins: list[LengthBin]) -> Iterator[str]:
    """Yields one line for each bin, from the first to the last that has an utterance."""
    counts = [length_bin.utterances for length_bin in bins]
    filled = [index for index, count in enumerate(counts) if count > 0]
    for index in range(filled[0], filled[-1] + 1):
        start = bins[index].from_seconds
        is_last = index == len(bins) - 1
        label = f"from {start} s" if is_last else f"{start} to {bins[index + 1].from_seconds} s"
        bar = "#" * math.ceil(_MAX_BAR_WIDTH * counts[index] / max(counts))
        yield f"  {label:>10} {counts[index]:>10,} {bar}".rstrip()
