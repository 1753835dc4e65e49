"""Finds the folders in which the relative audio paths of a job's manifests start, for `init`.

Such a folder is called a root. By default it is the manifest's own folder, which is written here as None. A job can
set one root for all manifests with `data.audio_root`, and a training manifest can override that.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from accel_asr.data.file_search import list_likely_roots, path_exists
from accel_asr.data.manifests import splits, tree
from accel_asr.data.manifests.formats import kaldi
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.utils.text import format_list


@dataclass(frozen=True)
class AudioRoots:
    """The roots that a job must set so that all its audio is found."""

    shared: Path | None = None  # The value for `data.audio_root`.
    # The root of each training manifest for which the shared one is wrong, by the manifest's path.
    per_manifest: dict[Path, Path] = field(default_factory=dict)

    @classmethod
    def find(cls, train: Sequence[Path], scored: Sequence[Path], options: ManifestOptions) -> "AudioRoots":
        """Finds the roots for the training manifests and for the validation and test ones, which are `scored`.

        A scored manifest cannot override the shared root, so that root must be right for all of them. Raises
        `UserError` if there is no such root. If there are several, the one that suits most training manifests wins.
        """
        root_of = {manifest: find_audio_root(manifest, options) for manifest in (*scored, *train)}
        distinct_roots = [root for root in dict.fromkeys(root_of.values()) if root is not None]
        if not distinct_roots:
            return cls()

        def is_right_for(manifest: Path, root: Path | None) -> bool:
            if root == root_of[manifest]:
                return True
            # Two roots may lead to the same files, through links or because the paths are absolute.
            files = _resolve_first_files(manifest, root, options)
            return files == _resolve_first_files(manifest, root_of[manifest], options)

        # For each root that could be the shared one, the training manifests that would have to override it.
        overriding_manifests: dict[Path | None, list[Path]] = {}
        for root in (*distinct_roots, None):
            if all(is_right_for(manifest, root) for manifest in scored):
                overriding_manifests[root] = [manifest for manifest in train if not is_right_for(manifest, root)]
        if not overriding_manifests:
            raise UserError(
                f"The audio of {format_list(scored)} starts in different folders, "
                "but a job has one data.audio_root for them. "
                "Write each anew with `accel-asr check MANIFEST --set data.audio_root=FOLDER --clean NEW.jsonl`."
            )

        shared = min(overriding_manifests, key=lambda root: len(overriding_manifests[root]))
        # A root of None cannot be written as an override. Such a manifest gets its default root, spelled out.
        overrides = {
            manifest: root_of[manifest] or _read_first_utterances(manifest, options)[0].root
            for manifest in overriding_manifests[shared]
        }
        return cls(shared, overrides)


def find_audio_root(path: Path, options: ManifestOptions) -> Path | None:
    """Returns the root that one manifest needs. Returns None if it needs none, or if its audio is found nowhere."""
    utterances = [utterance for utterance in _read_first_utterances(path, options) if not utterance.is_command]
    if not utterances:
        return _find_root_of_manifest_list(path, options)
    if any(utterance.span for utterance in utterances):  # The audio is inside shards, which were found.
        return None
    root = utterances[0].root
    manifest = utterances[0].manifest or path
    if not any(path_exists(utterance.path) for utterance in utterances):
        return _find_root_with_most_files([utterance.source for utterance in utterances], manifest)
    # The audio was found. But the table reader may have guessed the root: it tries folders beside the table, such as
    # wavs/. The job should name that folder, since the guess would fail once a second folder has the same files.
    # If `root == manifest`, the manifest is itself a folder, and nothing was guessed.
    is_beside_manifest = root.parent == manifest.parent and root != manifest
    return root if is_beside_manifest else None


def _find_root_of_manifest_list(path: Path, options: ManifestOptions) -> Path | None:
    """For a file that gave no utterances, tries the likely roots and returns the first with which it gives some.

    The file may be a list of shards or manifests. The names in such a list start at the root, as audio paths do.
    """
    # A folder is no such list. Nor is a Kaldi file, which also gives no utterances here if its audio is all commands.
    if not path.is_file() or kaldi.find_wav_scp(path):
        return None
    for root in list_likely_roots(path):
        if _read_first_utterances(path, replace(options, audio_root=root)):
            return root
    return None


def _find_root_with_most_files(sources: Sequence[str], manifest: Path) -> Path | None:
    """Returns the likely root under which most of the paths exist. Raises `UserError` if that is ambiguous."""
    found_by_root = {
        root: [source for source in sources if path_exists(root / source)] for root in list_likely_roots(manifest)
    }
    max_count = max(map(len, found_by_root.values()))
    if max_count == 0:
        return None
    best_roots = [root for root in found_by_root if len(found_by_root[root]) == max_count]
    is_beside_manifest = best_roots[0].parent == manifest.absolute().parent
    # `list_likely_roots` puts the folders above the manifest first, nearest first, and then the working directory. A
    # tie among those is settled by that order.
    if not is_beside_manifest:
        return best_roots[0]

    # Folders beside a manifest may hold different audio under the same names, as clean/ and noisy/ do.
    best_roots = [root for root in best_roots if _is_named_for(root, manifest)] or best_roots
    first_files = {os.path.realpath(root / found_by_root[root][0]) for root in best_roots}
    if len(first_files) > 1:
        raise UserError(
            f"{manifest}: its audio could be in any of {format_list(best_roots)}. "
            "Name one with --set data.audio_root=FOLDER."
        )
    return best_roots[0]


def _is_named_for(folder: Path, manifest: Path) -> bool:
    """Returns whether the folder has the manifest's name or names the same split, as dev/ does for valid.csv."""
    if folder.name == manifest.stem:
        return True
    split = tree.find_split_in_name(manifest)
    return split is not None and tree.find_split_in_name(folder) == split


def _read_first_utterances(path: Path, options: ManifestOptions) -> list[Utterance]:
    return [row for row in splits.read_first_rows(path, options) if isinstance(row, Utterance)]


def _resolve_first_files(path: Path, root: Path | None, options: ManifestOptions) -> list[str]:
    """Returns the real audio paths of a manifest's first rows under this root, or their keys for audio in a shard."""
    utterances = _read_first_utterances(path, replace(options, audio_root=root))
    return [utterance.key if utterance.span else os.path.realpath(utterance.path) for utterance in utterances]
