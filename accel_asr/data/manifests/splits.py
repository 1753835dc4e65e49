"""Finding the splits that a corpus already has."""

import itertools
import re
import tempfile
from pathlib import Path

from accel_asr.data import manifests as formats
from accel_asr.data.manifests import folders, selecting, tree
from accel_asr.data.manifests.reading import ManifestOptions, Reading, Row
from accel_asr.data.utterance import Utterance
from accel_asr.utils.text import format_list

_LOOKED_AT, _SCANNED = 20, 1_000_000
_SHARD_NUMBER = re.compile(r"\d{4,}(-of-\d+)?(-[0-9a-f]+)?(?=\.\w+$)")

Splits = dict[str, list[Path]]


def find_splits(data: Path, options: ManifestOptions) -> tuple[Splits, list[str]]:
    """The manifests of train, valid and test, and a note on data that lies beside them and is not used."""
    folder, splits = _named_splits(data)
    if not splits:
        return _inner_splits(data, options), _not_used(data, folders.passed_over(data) if data.is_dir() else [])
    used = {path for paths in splits.values() for path in paths}
    paths = [path for path in tree.children(folder) if path not in used] if folder != data.parent else []
    unused = [*tree.all_manifests(paths), *(p for p in paths if p.is_dir() and any(folders.transcribed_folders(p)))]
    found: Splits = {"train": []} | {name: _with_patterns(paths) for name, paths in splits.items() if name != "train"}
    for path in _with_patterns(splits["train"]):
        for name, inner in (_inner_splits(path, options) if _has_marks(path, options) else {"train": [path]}).items():
            found.setdefault(name, []).extend(inner)
    return found, _not_used(folder, unused)


def _not_used(folder: Path, paths: list[Path]) -> list[str]:
    return [f"In {folder}, these are not used: {format_list((path.name for path in paths), 12)}."] * bool(paths)


def _has_marks(path: Path, options: ManifestOptions) -> bool:
    """Whether rows name their split. That counts for more than the name of a file such as training_data.csv."""
    rows = first_rows(path, options) if path.suffix.lower() not in tree.SHARD_SUFFIXES else []
    return any(isinstance(one, Utterance) and one.split_marks for one in rows)


def _named_splits(data: Path) -> tuple[Path, Splits]:
    """Files and folders that are named for one. Given the training split, its neighbours are the others."""
    folder = data
    while folder.is_dir() and not any((folder / name).exists() for name in tree.OWN_MANIFESTS):
        splits = tree.splits_in(folder)
        if "train" in splits and (len(splits) > 1 or splits["train"][0].is_file()):
            return folder, splits
        if (folder / "validated.tsv").exists():
            return folder, {"train": [folder / "validated.tsv"]}  # a release of Common Voice that has no splits yet
        inner = [path for path in tree.children(folder) if path.is_dir()]
        inner = [path for path in inner if path.name == "data"] or inner
        if len(inner) != 1 or inner[0].is_symlink():
            break
        folder = inner[0]
    if tree.split_of(data) != "train" or not data.parent.is_dir():
        return data, {}
    others = tree.splits_in(data.parent)
    alike = {name: [path for path in paths if path.is_dir() == data.is_dir()] for name, paths in others.items()}
    return data.parent, {name: paths for name, paths in alike.items() if paths} | {"train": [data]}


def _inner_splits(data: Path, options: ManifestOptions) -> Splits:
    """Those that the rows name, or the folders of their audio."""
    found = set[str | None]()
    if data.is_dir() and not any((data / name).exists() for name in tree.OWN_MANIFESTS):
        found = {tree.split_along(one.relative_to(data)) or "train" for one in folders.transcribed_folders(data)}
    if not found and data.suffix.lower() not in tree.SHARD_SUFFIXES:
        rows = (row for part in formats.parts(data, Reading(options.without_listening)) for row in part.rows())
        unpacked = itertools.takewhile(lambda one: not one.span, (row for row in rows if isinstance(row, Utterance)))
        found = {selecting.split_of_row(one, data) for one in itertools.islice(unpacked, _SCANNED)}
    if len(found) < 2 or found.isdisjoint({"train", None}):
        return {"train": [data]}
    found.add("train")
    return {name: [data.with_name(f"{data.name}#{name}")] for name in reversed(tree.SPLIT_WORDS) if name in found}


def _with_patterns(paths: list[Path]) -> list[Path]:
    """Numbered shards are one manifest, if a pattern names them and no others."""
    names = (_SHARD_NUMBER.sub("*", one.name) if one.suffix in tree.SHARD_SUFFIXES else one.name for one in paths)
    patterns = [paths[0].with_name(name) for name in dict.fromkeys(names)]
    matched = {path for one in patterns for path in (one.parent.glob(one.name) if "*" in one.name else [one])}
    return patterns if matched == set(paths) else paths


def first_rows(path: Path, options: ManifestOptions) -> list[Row]:
    with tempfile.TemporaryDirectory() as store:
        parts = formats.parts(path, Reading(options.without_listening, Path(store)))
        return list(itertools.islice((row for part in parts for row in part.rows()), _LOOKED_AT))
