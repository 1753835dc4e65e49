"""Finds the splits that a corpus already has, for `init` and `check`.

A split is one of a corpus's sets: "train", "valid" or "test". The splits may be separate files or folders that are
named for them. They may also share one manifest, where a field of each row or its audio's folder tells them apart.
The result is then a path such as `all.csv#test`, which selecting.py reads.
"""

import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from accel_asr.data import manifests
from accel_asr.data.manifests import folders, selecting, tree
from accel_asr.data.manifests.reading import ManifestOptions, ReadContext, Row
from accel_asr.data.utterance import Utterance
from accel_asr.utils.text import format_list

_FIRST_ROWS = 20  # How many rows `read_first_rows` returns.
_MAX_SCANNED_ROWS = 1_000_000  # Bounds the time of a scan. A split that only later rows name is not found.
_MAX_LISTED_FILES = 12
# Matches the part of a shard's name that varies, such as "00003-of-00010-9f2c" in train-00003-of-00010-9f2c.parquet.
_SHARD_NUMBER = re.compile(r"\d{4,}(-of-\d+)?(-[0-9a-f]+)?(?=\.\w+$)")

Splits = dict[str, list[Path]]  # The manifests of each split.


def find_splits(data: Path, options: ManifestOptions) -> tuple[Splits, list[str]]:
    """Returns the manifests of each split that `data` has, and notes that tell the user of any unused data.

    `data` is a corpus's folder or a manifest. The result always has a "train" entry.
    """
    folder, named_splits = _find_named_splits(data)
    if not named_splits:
        splits = _find_splits_inside(data, options)
        ignored = folders.list_ignored_manifests(data) if data.is_dir() else []
        return splits, _format_unused_notes(data, ignored)

    # A user who gave the training split itself has chosen it, and needs no note on its neighbours.
    unused = [] if folder == data.parent else _list_unused_data(folder, named_splits)
    splits = {"train": []}
    for split, paths in named_splits.items():
        if split != "train":
            splits[split] = _collapse_shards(paths)
    for path in _collapse_shards(named_splits["train"]):
        # A file such as training_data.csv may hold all the splits. If its rows have a split field, that field decides.
        inner_splits = _find_splits_inside(path, options) if _has_split_field(path, options) else {"train": [path]}
        for split, paths in inner_splits.items():
            splits.setdefault(split, []).extend(paths)
    return splits, _format_unused_notes(folder, unused)


def read_first_rows(path: Path, options: ManifestOptions) -> list[Row]:
    """Returns the first few rows of a manifest. Audio that is extracted for them, as from Parquet, is deleted again."""
    with tempfile.TemporaryDirectory() as extraction_folder:
        context = ReadContext(options.without_speech_detection(), Path(extraction_folder))
        return list(itertools.islice(_read_rows(path, context), _FIRST_ROWS))


def _read_rows(path: Path, context: ReadContext) -> Iterator[Row]:
    for part in manifests.read_parts(path, context):
        yield from part.rows()


def _find_named_splits(data: Path) -> tuple[Path, Splits]:
    """Finds files or folders that are named for a split. Returns the folder that holds them, and the splits, if any.

    If `data` is itself named as the training split, its neighbours are the other splits.
    """
    # A downloaded corpus is often wrapped in folders that hold nothing else, so go down through those.
    folder = data
    while _is_folder_without_manifest(folder):
        splits = tree.find_splits_by_name(folder)
        # A subfolder named for training, with no other split beside it, may be just one more wrapper.
        if "train" in splits and (len(splits) > 1 or splits["train"][0].is_file()):
            return folder, splits
        if (folder / "validated.tsv").exists():  # A release of Common Voice that has no splits yet.
            return folder, {"train": [folder / "validated.tsv"]}
        subfolders = [path for path in tree.list_children(folder) if path.is_dir()]
        # A subfolder named data/, as on the Hugging Face Hub, is entered even if it has siblings.
        subfolders = [path for path in subfolders if path.name == "data"] or subfolders
        # A link is not followed, since it could lead back up and make this loop endless.
        if len(subfolders) != 1 or subfolders[0].is_symlink():
            break
        folder = subfolders[0]

    if tree.find_split_in_name(data) != "train" or not data.parent.is_dir():
        return data, {}
    splits = {}
    for split, paths in tree.find_splits_by_name(data.parent).items():
        # The neighbours of a file must be files, and those of a folder must be folders.
        neighbours = [path for path in paths if path.is_dir() == data.is_dir()]
        if neighbours:
            splits[split] = neighbours
    splits["train"] = [data]
    return data.parent, splits


def _find_splits_inside(data: Path, options: ManifestOptions) -> Splits:
    """Returns the splits inside one manifest or folder. A row's split comes from its fields or its audio's folders.

    `data` is divided only if that leaves something to train on and something to keep out. Otherwise all of it is
    returned as the training split, even if every row is marked "test".
    """
    found_splits: set[str | None] = set()  # None is for rows that are marked with an unknown word.
    if _is_folder_without_manifest(data):
        for folder in folders.find_transcribed_folders(data):
            found_splits.add(tree.find_split_in_path(folder.relative_to(data)) or "train")
    if not found_splits and not tree.has_shard_suffix(data):  # Shards are too slow to scan.
        found_splits = _scan_rows_for_splits(data, options)
    # Rows with an unknown mark count here, because reading `data#train` is what reports them to the user.
    has_training_rows = "train" in found_splits or None in found_splits
    if len(found_splits) < 2 or not has_training_rows:
        return {"train": [data]}
    found_splits.add("train")
    return {split: [data.with_name(f"{data.name}#{split}")] for split in tree.SPLITS if split in found_splits}


def _scan_rows_for_splits(data: Path, options: ManifestOptions) -> set[str | None]:
    """Returns the splits that a manifest's rows belong to. It stops if the audio is in shards, which read slowly."""
    rows = _read_rows(data, ReadContext(options.without_speech_detection()))
    utterances = (row for row in rows if isinstance(row, Utterance))
    found_splits = set()
    for utterance in itertools.islice(utterances, _MAX_SCANNED_ROWS):
        if utterance.span:
            break
        found_splits.add(selecting.find_split_of_row(utterance, data))
    return found_splits


def _is_folder_without_manifest(path: Path) -> bool:
    """Returns whether the path is a folder with no file, such as metadata.csv, that describes all of it."""
    return path.is_dir() and not any(child.name.lower() in tree.FOLDER_MANIFESTS for child in path.iterdir())


def _has_split_field(path: Path, options: ManifestOptions) -> bool:
    """Reads the manifest's first rows, and returns whether any has a "split", "subset" or "set" field."""
    if tree.has_shard_suffix(path):  # Shards are never divided: see `_find_splits_inside`.
        return False
    return any(isinstance(row, Utterance) and row.split_marks for row in read_first_rows(path, options))


def _collapse_shards(paths: list[Path]) -> list[Path]:
    """Replaces numbered shards with patterns such as train-*.parquet, unless those would match other files too."""
    names = [_SHARD_NUMBER.sub("*", path.name) if tree.has_shard_suffix(path) else path.name for path in paths]
    patterns = [paths[0].with_name(name) for name in dict.fromkeys(names)]
    matches: set[Path] = set()
    for pattern in patterns:
        matches.update(pattern.parent.glob(pattern.name) if "*" in pattern.name else [pattern])
    return patterns if matches == set(paths) else paths


def _list_unused_data(folder: Path, splits: Splits) -> list[Path]:
    """Returns what the folder holds that is in no split: first manifests, then subfolders with transcribed audio."""
    used = {path for paths in splits.values() for path in paths}
    others = [path for path in tree.list_children(folder) if path not in used]
    unused_manifests = [path for path in others if tree.has_manifest_name(path)]
    unused_folders = [path for path in others if path.is_dir() and any(folders.find_transcribed_folders(path))]
    return unused_manifests + unused_folders


def _format_unused_notes(folder: Path, unused: list[Path]) -> list[str]:
    if not unused:
        return []
    names = format_list((path.name for path in unused), _MAX_LISTED_FILES)
    return [f"In {folder}, these are not used: {names}."]
