"""Finding where the relative paths of a job's manifests start."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from accel_asr.data.manifests import tree
from accel_asr.data.manifests.formats import kaldi
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.manifests.splits import first_rows
from accel_asr.data.utterance import Utterance, likely_roots
from accel_asr.errors import UserError
from accel_asr.utils.text import format_list


@dataclass(frozen=True)
class AudioRoots:
    shared: Path | None = None  # data.audio_root
    own: dict[Path, Path] = field(default_factory=dict)  # of the training manifests that the shared one does not suit

    @classmethod
    def find(cls, train: Sequence[Path], scored: Sequence[Path], options: ManifestOptions) -> "AudioRoots":
        """A set that is scored has no root of its own, so those sets choose the shared one."""
        roots = {path: find_audio_root(path, options) for path in (*scored, *train)}
        needed = [root for root in dict.fromkeys(roots.values()) if root]
        if not needed:
            return cls()

        def suits(root: Path | None, path: Path) -> bool:
            return root == roots[path] or _first_files(path, root, options) == _first_files(path, roots[path], options)

        candidates = [root for root in (*needed, None) if all(suits(root, path) for path in scored)]
        unsuited = {root: [path for path in train if not suits(root, path)] for root in candidates}
        if candidates:
            shared = min(candidates, key=lambda root: len(unsuited[root]))
            own = {path: roots[path] or _first_utterances(path, options)[0].root for path in unsuited[shared]}
            return cls(shared, own)
        raise UserError(
            f"The audio of {format_list(scored)} starts in different folders, but a job has one data.audio_root for them. "
            "Write each anew with `accel-asr check MANIFEST --set data.audio_root=FOLDER --clean NEW.jsonl`."
        )


def _first_utterances(path: Path, options: ManifestOptions) -> list[Utterance]:
    return [row for row in first_rows(path, options) if isinstance(row, Utterance)]


def _first_files(path: Path, root: Path | None, options: ManifestOptions) -> list[str]:
    utterances = _first_utterances(path, replace(options, audio_root=root))
    return [utterance.key if utterance.span else os.path.realpath(utterance.path) for utterance in utterances]


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - pathlib's raises on a name that is too long


def find_audio_root(path: Path, options: ManifestOptions) -> Path | None:
    """None if the paths start at the manifest, or if the audio is found nowhere."""
    if utterances := [utterance for utterance in _first_utterances(path, options) if not utterance.is_command]:
        root, manifest = utterances[0].root, utterances[0].manifest or path
        if any(utterance.span for utterance in utterances):
            return None
        if not any(_exists(utterance.path) for utterance in utterances):
            return _root_with_most([utterance.source for utterance in utterances], manifest)
        # A table's reader finds a folder beside it by itself. The job names it, in case a second one appears.
        return root if root.parent == manifest.parent and root != manifest else None
    if not path.is_file() or kaldi.audio_list_of(path):
        return None
    for root in likely_roots(path):  # it may be a list of shards, which start there too
        if _first_utterances(path, replace(options, audio_root=root)):
            return root
    return None


def _root_with_most(sources: Sequence[str], manifest: Path) -> Path | None:
    found = {root: [source for source in sources if _exists(root / source)] for root in likely_roots(manifest)}
    most = max(map(len, found.values()))
    if not most:
        return None
    best = [root for root in found if len(found[root]) == most]
    if best[0].parent != manifest.absolute().parent:
        return best[0]
    # Folders beside a manifest may hold other audio under the same names, as clean/ and noisy/ do.
    split = tree.split_of(manifest)
    best = [root for root in best if root.name == manifest.stem or (split and tree.split_of(root) == split)] or best
    if len({os.path.realpath(root / found[root][0]) for root in best}) > 1:
        raise UserError(
            f"{manifest}: its audio could be in any of {format_list(best)}. Name one with --set data.audio_root=FOLDER."
        )
    return best[0]
