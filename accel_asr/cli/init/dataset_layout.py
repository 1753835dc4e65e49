"""Finds which manifests in some data are the training, validation and test sets, for `init`.

A corpus's folder often has more manifests than a job should use, such as both a whole training set and its parts.
Those that are not used get a note. A "scored" set is a validation or a test set. An index is the parsed and cached
form of a manifest, and an audio root is the folder where a manifest's relative audio paths start.
"""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from accel_asr.data.index import cache
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests import splits
from accel_asr.data.manifests.audio_roots import AudioRoots
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.utils.terminal import show_progress

logger = logging.getLogger(__name__)

PathsBySplit = dict[str, list[Path]]  # the manifests of "train", "valid" and "test"


@dataclass(frozen=True)
class DatasetLayout:
    """The manifests that a job for the data should use, each with its index."""

    train: dict[Path, Index]
    valid: dict[Path, Index]
    test: dict[Path, Index]
    audio_roots: AudioRoots  # where their relative audio paths start, if that had to be searched for
    user_manifests: set[Path]  # the manifests that --set names, which are always used
    notes: list[str]

    @property
    def train_rows(self) -> Rows:
        return Rows(list(self.train.values()))

    @property
    def scored_rows(self) -> Rows:
        return Rows([*self.valid.values(), *self.test.values()])


def find_layout(data: Path, settings: DataSection, user_keys: Collection[str]) -> DatasetLayout:
    """Finds and indexes the sets in a manifest or a folder.

    `settings` is the [data] section that --set gives, and `user_keys` are the dotted keys of --set.
    """
    user_paths = _user_paths(settings, user_keys)
    user_manifests = {path for paths in user_paths.values() for path in paths}
    paths_by_split, notes = _find_paths(data, settings, user_paths, user_keys)
    logger.debug("The manifests in %s are %s", data, paths_by_split)
    audio_roots = _find_audio_roots(paths_by_split, settings, user_manifests)

    root_by_manifest = _user_audio_roots(settings) | audio_roots.per_manifest
    shared_root = settings.audio_root or audio_roots.shared
    cache_folder = cache.cache_folder(settings.cache_dir)
    indexes: dict[str, dict[Path, Index]] = {split: {} for split in paths_by_split}
    for split, paths in paths_by_split.items():
        for path in paths:
            options = replace(ManifestOptions.of(settings), audio_root=root_by_manifest.get(path, shared_root))
            if split != "train" and path not in user_manifests and not splits.read_first_rows(path, options):
                notes.append(f"{path} has no rows, so it is not used.")
                continue
            # As in a run, only a training manifest's "duration" is believed. Scored audio is always measured.
            trust_duration = split == "train" and settings.trust_duration
            indexes[split][path] = cache.open_index(path, options, trust_duration, cache_folder, show_progress)

    layout = DatasetLayout(indexes["train"], indexes["valid"], indexes["test"], audio_roots, user_manifests, notes)
    return _drop_oversized_valid_sets(_drop_overlapping_train_sets(layout))


def set_name(path: Path) -> str:
    """Returns a short name for a manifest or a folder: "dev" for dev.jsonl, and also for Kaldi's dev_wav.scp."""
    stem = path.name.partition(".")[0].replace("wav", "")
    return re.sub(r"[^\w-]+", "", stem).strip("_-") or "set"  # keeps letters, digits, "_" and "-". wav.scp gives "set".


def _user_paths(settings: DataSection, user_keys: Collection[str]) -> PathsBySplit:
    """Returns the manifests that --set names."""
    # Unless --set gives data.train, `settings.corpora` holds only the argument of `init`, as a placeholder.
    train = [corpus.path for corpus in settings.corpora] if "data.train" in user_keys else []
    return {"train": train, "valid": list(settings.valid.values()), "test": list(settings.test.values())}


def _user_audio_roots(settings: DataSection) -> dict[Path, Path]:
    """Returns the audio roots that --set gives to single training manifests."""
    return {corpus.path: corpus.audio_root for corpus in settings.corpora if corpus.audio_root}


def _find_paths(
    data: Path, settings: DataSection, user_paths: PathsBySplit, user_keys: Collection[str]
) -> tuple[PathsBySplit, list[str]]:
    """Returns the manifests of each split, from the data and from --set, and notes for the user.

    `--set data.valid=PATH` replaces the validation sets in the data, and `--set data.valid.NAME=PATH` adds to them.
    """
    detected_paths, notes = splits.find_splits(data, ManifestOptions.of(settings))
    if settings.hold_out:
        for path in detected_paths.pop("valid", []):
            notes.append(f"{path} is not used, since data.hold_out takes its place.")
    paths_by_split = {}
    for split, paths in user_paths.items():
        is_replaced = f"data.{split}" in user_keys
        paths_by_split[split] = paths if is_replaced else [*detected_paths.get(split, []), *paths]
    return paths_by_split, notes


def _find_audio_roots(paths_by_split: PathsBySplit, settings: DataSection, user_manifests: set[Path]) -> AudioRoots:
    """Searches for the folders where the manifests' relative audio paths start, unless --set gives them."""
    if settings.audio_root is not None:
        return AudioRoots()
    user_roots = _user_audio_roots(settings)
    train = [path for path in paths_by_split["train"] if path not in user_roots]
    scored = [*paths_by_split["valid"], *paths_by_split["test"]]
    audio_roots = AudioRoots.find(train, scored, ManifestOptions.of(settings))
    # A manifest that --set names goes into the job as the user wrote it, so `init` cannot attach a root to it.
    for path, root in audio_roots.per_manifest.items():
        if path in user_manifests:
            entry = f'{{ path = "{path}", audio_root = "{root}" }}'
            raise UserError(f"The audio of {path} starts elsewhere than that of the other sets. Give it as {entry}.")
    return audio_roots


def _drop_overlapping_train_sets(layout: DatasetLayout) -> DatasetLayout:
    """Drops the training manifests that share audio with another set. At least one always stays.

    A corpus's validation set is often cut from its training set. The corpus may then have two training manifests: the
    whole set, and the set without the validation rows. So a manifest that shares nothing with the scored sets is
    preferred, and after that a larger one.
    """
    scored = [*layout.valid.values(), *layout.test.values()]

    def preference(path: Path) -> tuple[bool, int]:
        """Returns a sort key that puts manifests without shared audio first, and then those with more rows."""
        return _shares_audio(layout.train[path], scored), -len(layout.train[path])

    train: dict[Path, Index] = {}
    notes = list(layout.notes)
    for path in sorted(layout.train, key=preference):
        index = layout.train[path]
        may_be_dropped = bool(train) and path not in layout.user_manifests  # the most preferred one always stays
        if may_be_dropped and _shares_audio(index, [*train.values(), *scored]):
            notes.append(f"{path} shares audio with another set, so it is not used.")
        else:
            train[path] = index
    return replace(layout, train=dict(sorted(train.items())), notes=notes)


def _drop_oversized_valid_sets(layout: DatasetLayout) -> DatasetLayout:
    """Drops each validation set that shares its audio with over half of the training rows, unless --set names it.

    Training leaves out the rows whose audio is in a validation set, so such a set would remove most of the data.
    """
    train_rows = layout.train_rows
    valid = {}
    notes = list(layout.notes)
    for path, index in layout.valid.items():
        shared_count = len(train_rows.shared_with(Rows([index])))
        if shared_count > len(train_rows) / 2 and path not in layout.user_manifests:
            notes.append(f"{path} is most of the training data, so it is not used for validation.")
        else:
            valid[path] = index
    return replace(layout, valid=valid, notes=notes)


def _shares_audio(index: Index, others: list[Index]) -> bool:
    return bool(others) and len(Rows([index]).shared_with(Rows(others))) > 0
