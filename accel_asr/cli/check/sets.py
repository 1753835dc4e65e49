"""Reads a job's manifests into its training, validation and test sets, and finds audio that occurs twice.

The sets come out as training would form them: audio that is also in a validation or test set is removed from the
training set, and `data.hold_out` moves a part of the training set into a validation set.
A "scored" set is a validation or a test set. A row is one utterance, and an index is the parsed form of a manifest.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from accel_asr.cli.check.manifest_faults import InspectedManifest, inspect_manifest
from accel_asr.cli.check.subject import CheckSubject
from accel_asr.data.checks.audio import HashedRows, find_copied_audio, find_repeated_audio, shared_audio
from accel_asr.data.checks.observations import Tally
from accel_asr.data.index import cache, overlap
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.sampling.holdout import choose_held_out
from accel_asr.data.utterance import Fault
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.utils.terminal import show_progress

# Kinds of fault. Each continues a count in the summary, as in "3 with the audio of another row".
_IN_TRAINING_DATA = "with audio that is also in the training data"
_REPEATED = "with the audio of another row"


@dataclass(frozen=True)
class InspectedSets:
    """The sets of a job, and the faults that were found while reading them."""

    by_name: dict[str, HashedRows]  # each set's usable rows, with hashes of their samples. "train" comes first.
    indexes: list[Index]  # one for each manifest
    faults: list[Fault]
    copies: Tally  # counts the rows that point to a copy of the audio of an earlier row of their set


def inspect_sets(subject: CheckSubject, decode_audio: bool, stack: ExitStack) -> InspectedSets:
    """Reads and inspects all of the job's manifests. Their indexes are temporary, and last until `stack` closes."""
    settings = subject.job.data

    def inspect(path: Path, audio_root: Path | None = None) -> InspectedManifest:
        options = ManifestOptions.of(settings, audio_root)
        cache_folder = cache.cache_folder(settings.cache_dir)
        index = stack.enter_context(cache.scratch_index(path, options, cache_folder, show_progress))
        return inspect_manifest(path, index, decode_audio)

    train_manifests = [inspect(corpus.path, corpus.audio_root) for corpus in settings.corpora]
    scored_manifests = {name: inspect(path) for name, path in subject.scored_manifests.items()}
    manifests = [*train_manifests, *scored_manifests.values()]
    faults = [fault for manifest in manifests for fault in manifest.faults]

    sets = {"train": _usable_rows(train_manifests)}
    for name, manifest in scored_manifests.items():
        sets[name] = _usable_rows([manifest])

    # A "copy" has the samples of an earlier row under another name, and is only counted. A "repetition" names the very
    # same segment of the same file, and is a fault.
    copies = Tally()
    for hashed_rows in sets.values():
        for row, original in find_copied_audio(hashed_rows):
            copies.add(hashed_rows.rows[row], f"the same samples as {original.place}")
        faults += _repetition_faults(hashed_rows.rows)

    # Overlap is always reported. `data.allow_overlap` decides only whether the training rows stay in their set.
    for name in scored_manifests:
        faults += _overlap_faults(sets["train"], sets[name])
        sets["train"] = _without_overlap(sets["train"], sets[name], settings)

    if settings.hold_out and len(sets["train"].rows):
        try:
            is_held_out = choose_held_out(sets["train"].rows, settings)
            sets["valid"] = sets["train"].take(is_held_out)
            remainder = sets["train"].take(~is_held_out)
            # The split is by rows, so a held-out row may still overlap a remaining one, or be a copy of it.
            faults += _overlap_faults(remainder, sets["valid"])
            sets["train"] = _without_overlap(remainder, sets["valid"], settings)
        except UserError as error:  # the data cannot be split as `data.hold_out_by` asks
            faults.append(Fault(subject.path, 0, str(error)))
    return InspectedSets(sets, [manifest.index for manifest in manifests], faults, copies)


def _usable_rows(manifests: list[InspectedManifest]) -> HashedRows:
    """Returns the usable rows of some manifests as one set."""
    rows = Rows([manifest.index for manifest in manifests])
    sample_hashes = np.concatenate([manifest.all_rows.sample_hashes for manifest in manifests])
    is_usable = np.concatenate([manifest.is_usable for manifest in manifests])
    return HashedRows(rows, sample_hashes).take(is_usable)


def _repetition_faults(rows: Rows) -> Iterator[Fault]:
    """Yields a fault for each row that names the same segment of the same file as an earlier row."""
    for row, original in find_repeated_audio(rows):
        yield rows[row].fault(f"is the same audio as {original.place}.", _REPEATED)


def _overlap_faults(train: HashedRows, scored: HashedRows) -> Iterator[Fault]:
    """Yields a fault for each row of a validation or test set whose audio is in the training data."""
    for utterance, training_row in shared_audio(train, scored):
        yield utterance.fault(f"shares its audio with the training row {training_row.place}.", _IN_TRAINING_DATA)


def _without_overlap(train: HashedRows, scored: HashedRows, settings: DataSection) -> HashedRows:
    """Returns the training rows whose audio is not in a validation or test set, or all if the job allows overlap."""
    if settings.allow_overlap:
        return train
    # `twins` has, for each training row, a scored row with the same audio, or NONE. This search, which a run makes too,
    # decodes only likely copies. Without --quick, `check` has decoded every row, so its hashes may reveal more copies.
    overlaps = overlap.shared_audio(train.rows, scored.rows).twins != overlap.NONE
    has_hash = train.sample_hashes != 0  # the hash is 0 for a row that is silent or was not decoded
    is_copy = has_hash & np.isin(train.sample_hashes, scored.sample_hashes)
    return train.take(~overlaps & ~is_copy)
