"""Finds the rows that this release reads differently from the release that wrote a checkpoint.

A fix to a reader can give the same files other samples, times or text. A resume must not train on those silently.
A checkpoint's digests of the data cannot show that a file now decodes to other samples. So this module looks for the
kinds of file that the fixes concern. Measuring such a file gives it a quirk: a flag for an oddity, such as a header
with a wrong length. A row is one utterance of a manifest.
"""

from contextlib import closing
from functools import partial

import numpy as np
from numpy.typing import NDArray

from accel_asr.checkpoint.state import State
from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.lengths import find_lengths
from accel_asr.data.audio.quirks import DESCRIPTIONS, Quirk
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.formats.subtitles import UNTIMED
from accel_asr.data.manifests.reading import PART_ROWS
from accel_asr.data.sampling.left_out import LeftOut
from accel_asr.data.utterance import ALL_ZEROS, ReadFlag
from accel_asr.training.setup.data import RunData
from accel_asr.utils.parallel import chunk_ranges, parallel_map
from accel_asr.utils.terminal import show_progress

# Checkpoints record this. Raise it with any fix that gives the same files other rows or other samples.
READING_VERSION = 2

_NEW_MANIFEST_RULE = "whose times, quotation marks, markup or samples are taken from the manifest by a new rule"
_MAX_NAMED_ROWS = 20  # for each cause


def find_reread_rows(data: RunData, state: State) -> dict[str, list[str]]:
    """Returns, for each set that has rows which are read differently, the lines of a message that names them.

    The keys are "train", "valid/NAME" and "test/NAME". If an earlier release wrote the checkpoint, this may open every
    audio file of the run.
    """
    if state.reading == READING_VERSION or state.step == 0:
        return {}
    lines_by_set = {}
    for key, corpus in data.named_sets.items():
        rows = corpus.utterances
        assert isinstance(rows, Rows)
        is_training = key == "train"
        has_other_digest = state.data.get(key) != data.digests[key]
        if is_training and has_other_digest:
            rows = Rows(rows.indexes)  # all rows of the manifests, since the new reading may leave some out
        if lines := describe_reread_rows(rows, has_other_digest=has_other_digest, is_training=is_training):
            lines_by_set[key] = lines
    return lines_by_set


def describe_reread_rows(rows: Rows, *, has_other_digest: bool, is_training: bool) -> list[str]:
    """Returns lines that give each cause with its rows. There are none if the set is read as it was.

    `has_other_digest` says whether the set's hash differs from the checkpoint's. That hash covers texts, times and
    lengths, so a row can have been parsed differently only if it does.
    """
    quirks = _read_all_quirks(rows)  # the `Quirk` bits of each row
    # Maps the description of each cause to a boolean array that marks the rows which it affects.
    masks = {cause: (quirks & quirk) > 0 for quirk, cause in DESCRIPTIONS.items() if quirk is not Quirk.SILENT}
    if is_training:  # training leaves out silent audio that has a transcript, while a scored set keeps it
        has_text = (rows.column("flags") & Flag.EMPTY) == 0
        masks[ALL_ZEROS] = ((quirks & Quirk.SILENT) > 0) & has_text

    by_cause = LeftOut()  # used only to count and name rows for each cause
    if has_other_digest:
        # The manifest readers set `REVISED` on each row that they now parse differently.
        masks[_NEW_MANIFEST_RULE] = (rows.column("marks") & ReadFlag.REVISED) > 0
        for index in rows.indexes:
            for fault, _ in index.faults():
                if fault.kind == UNTIMED:  # a subtitle block without times; it is a fault and no row, so it has no mask
                    by_cause.add_fault(fault)
    for cause, mask in masks.items():
        by_cause.add_rows(cause, rows, np.flatnonzero(mask), lambda row: "")  # a row's name gets no further detail

    lines = []
    for cause, count in by_cause.counts.items():
        lines.append(f"{count:,} {cause}:")
        lines += [f"  {name}" for name in by_cause.names[cause][:_MAX_NAMED_ROWS]]
        if count > _MAX_NAMED_ROWS:
            lines.append(f"  and {count - _MAX_NAMED_ROWS:,} more")
    return lines


def _read_all_quirks(rows: Rows) -> NDArray[np.uint16]:
    """Returns every row's quirks.

    The index, which caches what is known of a manifest's rows, has them only for the files that were opened to build
    it. The other rows have a fingerprint of 0, and their files are opened here.
    """
    quirks = rows.column("quirks").copy()
    unopened = np.flatnonzero(rows.column("fingerprint") == 0)
    if len(unopened) > PART_ROWS:  # more than one chunk of work, so the user may have to wait
        show_progress(
            f"An earlier release read this run's data. Looking into {len(unopened):,} utterances, once, for changes."
        )
    chunks = chunk_ranges(len(unopened), PART_ROWS)
    with closing(parallel_map(partial(_read_quirks, rows.take(unopened)), chunks)) as results:
        for chunk, chunk_quirks in zip(chunks, results, strict=True):
            quirks[unopened[chunk.start : chunk.stop]] = chunk_quirks
    return quirks


def _read_quirks(rows: Rows, chunk: range) -> list[int]:
    measured = find_lengths(rows[chunk.start : chunk.stop], trust=False, with_fingerprints=True)
    return [info.quirks if isinstance(info, AudioInfo) else 0 for info in measured]
