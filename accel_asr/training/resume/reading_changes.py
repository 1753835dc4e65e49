"""Resuming a run that an earlier release read the data for: the rows that are read differently now."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np
from numpy.typing import NDArray

from accel_asr.checkpoint.state import State
from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.lengths import lengths_of
from accel_asr.data.audio.quirks import DESCRIPTIONS, Quirk
from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.manifests.reading import PART_ROWS
from accel_asr.data.manifests.subtitles import UNTIMED
from accel_asr.data.sampling.selection import LeftOut
from accel_asr.data.utterance import ALL_ZEROS, ReadFlag
from accel_asr.training.setup.data import Data
from accel_asr.utils.parallel import chunk_ranges, parallel_map
from accel_asr.utils.terminal import show_progress

# Checkpoints record it. Raise it with any fix that gives the same files other rows or other samples.
READING_VERSION = 2

_OTHER_FIELDS = "whose times, quotation marks, markup or samples are taken from the manifest by a new rule"
_MOST_NAMED = 20  # for each cause


def revised_rows(data: Data, state: State) -> dict[str, list[str]]:
    """Lines that name such rows, by the name of their set among the digests. Other sets are absent."""
    if state.reading == READING_VERSION or not state.step:
        return {}
    sets = {"train": data.train}
    sets |= {f"valid/{name}": corpus for name, corpus in data.valid.items()}
    sets |= {f"test/{name}": corpus for name, corpus in data.test.items()}
    revised = {}
    for name, corpus in sets.items():
        rows = corpus.utterances
        assert isinstance(rows, Rows)
        has_other_rows = state.data.get(name) != data.digests[name]
        if name == "train" and has_other_rows:
            rows = Rows(rows.indexes)  # a row may be left out for how it is read now
        if lines := list(revisions_in(rows, has_other_rows, is_trained_on=name == "train")):
            revised[name] = lines
    return revised


def revisions_in(rows: Rows, has_other_rows: bool, is_trained_on: bool) -> Iterator[str]:
    """A digest sees texts, times and lengths, so those matter only with `has_other_rows`. It does not see samples."""
    found, quirks = LeftOut(), _all_quirks(rows)
    masks = {
        description: quirks & quirk > 0 for quirk, description in DESCRIPTIONS.items() if quirk is not Quirk.SILENT
    }
    if is_trained_on:  # a set that is scored keeps such rows
        masks[ALL_ZEROS] = (quirks & Quirk.SILENT > 0) & (rows.column("flags") & Flag.EMPTY == 0)
    if has_other_rows:
        masks[_OTHER_FIELDS] = rows.column("marks") & ReadFlag.REVISED > 0
        for fault, _ in (entry for index in rows.indexes for entry in index.faults()):
            if fault.kind == UNTIMED:
                found.add_fault(fault)
    for cause, mask in masks.items():
        found.add_rows(cause, rows, np.flatnonzero(mask), lambda row: "")
    for cause, count in found.counts.items():
        yield f"{count:,} {cause}:"
        yield from (f"  {name}" for name in found.names[cause][:_MOST_NAMED])
        if count > _MOST_NAMED:
            yield f"  and {count - _MOST_NAMED:,} more"


def _all_quirks(rows: Rows) -> NDArray[np.uint16]:
    """An index has looked into the audio of its first rows only."""
    quirks = rows.column("quirks").copy()
    unseen = np.flatnonzero(rows.column("fingerprint") == 0)
    if len(unseen) > PART_ROWS:
        show_progress(
            f"An earlier release read this run's data. Looking into {len(unseen):,} utterances, once, for changes."
        )
    parts = chunk_ranges(len(unseen), PART_ROWS)
    with closing(parallel_map(partial(_quirks_of, rows.take(unseen)), parts)) as results:
        for part, found in zip(parts, results, strict=True):
            quirks[unseen[part.start : part.stop]] = found
    return quirks


def _quirks_of(rows: Rows, part: range) -> list[int]:
    lengths = lengths_of(rows[part.start : part.stop], trust=False, with_fingerprints=True)
    return [length.quirks if isinstance(length, AudioInfo) else 0 for length in lengths]
