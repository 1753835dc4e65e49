"""Finding the splits that a corpus already has, and where its relative paths start."""

import itertools
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from accel_asr.data import formats
from accel_asr.data.formats import kaldi, tree
from accel_asr.data.formats.reading import Options, Reading, Row
from accel_asr.data.manifest import Utterance, likely_roots

_LOOKED_AT = 20
_SHARD_NUMBER = re.compile(r"\d{4,}.*(?=\.\w+$)")


def find_splits(data: Path) -> dict[str, list[Path]]:
    """The manifests of train, valid and test. Given one split, its neighbours of the same kind are the others."""
    folder = data
    while folder.is_dir() and not any((folder / name).exists() for name in tree.OWN_MANIFESTS):
        splits = {name: _with_patterns(paths) for name, paths in tree.splits_in(folder).items()}
        if "train" not in splits and (folder / "validated.tsv").exists():
            return {"train": [folder / "validated.tsv"]}  # a release of Common Voice that has no splits yet
        if "train" in splits:
            return splits
        inner = [path for path in tree.children(folder) if path.is_dir()]
        inner = [path for path in inner if path.name == "data"] or inner
        if len(inner) != 1 or inner[0].is_symlink():
            break
        folder = inner[0]
    if tree.split_of(data) != "train" or not data.parent.is_dir():
        return {"train": [data]}
    splits = {name: _with_patterns(paths) for name, paths in tree.splits_in(data.parent).items()}
    alike = {name: [path for path in paths if path.suffix == data.suffix] for name, paths in splits.items()}
    return {name: paths for name, paths in alike.items() if paths} | {"train": [data]}


def _with_patterns(paths: list[Path]) -> list[Path]:
    """Numbered shards are one manifest."""
    names = (_SHARD_NUMBER.sub("*", one.name) if one.suffix in tree.SHARD_SUFFIXES else one.name for one in paths)
    return [paths[0].with_name(name) for name in dict.fromkeys(names)]


def first_rows(path: Path, options: Options) -> list[Row]:
    with tempfile.TemporaryDirectory() as store:
        parts = formats.parts(path, Reading(options, Path(store)))
        return list(itertools.islice((row for part in parts for row in part.rows()), _LOOKED_AT))


def find_audio_root(path: Path, options: Options) -> Path | None:
    """None if the audio is found without one, or with none."""
    rows = first_rows(path, options)
    if utterances := [row for row in rows if isinstance(row, Utterance) and not row.is_command]:
        if any(one.span or os.path.exists(one.path) for one in utterances):  # noqa: PTH110 - never raises
            return None
        roots = likely_roots(utterances[0].manifest or path)
        return next((root for root in roots if any(os.path.exists(root / one.source) for one in utterances)), None)  # noqa: PTH110
    if not path.is_file() or kaldi.audio_list_of(path):
        return None
    for root in likely_roots(path):  # it may be a list of shards, which start there too
        if any(isinstance(row, Utterance) for row in first_rows(path, replace(options, audio_root=root))):
            return root
    return None
