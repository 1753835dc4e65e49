"""Recognizes what a corpus's files and folders are by their names, and walks its folder tree.

Nothing here opens a file. A split is one of a corpus's sets: "train", "valid" or "test".
"""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

AUDIO_SUFFIXES = (
    ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".aac", ".webm", ".sph", ".aiff", ".aif", ".amr",
    ".au", ".caf", ".mka", ".mkv", ".mov", ".wma", ".wv",
)  # fmt: skip
SUBTITLE_SUFFIXES = (".srt", ".vtt")
TRANSCRIPT_SUFFIXES = (".txt", ".lab", *SUBTITLE_SUFFIXES)
SHARD_SUFFIXES = (".parquet", ".tar")  # Shards hold the audio itself, and a corpus usually has many of them.
# A file with one of these names is the manifest of its whole folder. If a folder has several such files, only the one
# that stands highest in this list is read.
FOLDER_MANIFESTS = (
    "wav.scp",
    "manifest.jsonl",
    "metadata.csv",
    "metadata.jsonl",
    "metadata.parquet",
    "metadata.tsv",
    "tarred_audio_manifest.json",
)
# The names that a manifest may have, with the preferred format first. A folder often has the same data in several
# formats, and only one is read. `(?!.*word)` excludes every name that contains the word.
MANIFEST_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r".*cuts.*\.jsonl?(\.gz)?",  # Lhotse's cuts, such as cuts_train.jsonl.gz
        # JSON Lines, except Lhotse's recordings.jsonl. That has no text, and is read along with its supervisions.
        r"(?!.*recordings).*\.jsonl(\.gz)?",
        r".*\.(tsv|csv)(\.gz)?",
        # JSON, or WeNet's data.list, which holds JSON rows or the names of shards. The excluded files hold no
        # transcripts: recordings.json, config.json, dataset_info.json, dataset_dict.json and their like.
        r"(?!.*(recordings|config|_info|_dict)).*\.(json(\.gz)?|list)",
        r".*wav\.scp",
        r".*\.(parquet|tar)",
    )
]

SPLITS = ("train", "valid", "test")

# The words that name each split. If a name has the words of several splits, "test" wins over "valid", and "valid" over
# "train". So a folder named "train_test" counts as test data, and is not trained on by mistake.
_SPLIT_WORDS = {
    "test": {"test", "testing", "eval", "evaluation"},
    "valid": {"valid", "validation", "val", "dev", "development"},
    "train": {"train", "training", "fit"},
}

# A manifest's parsed rows are cached on disk, with a stamp for each input: a string that changes when the input does.
# The stamp of a folder tree comes from `compute_tree_stamp`. Its key starts with this prefix, as in "tree:/data/clips".
TREE_STAMP_PREFIX = "tree:"


class FolderListing(NamedTuple):
    """A folder, and the sorted names of what it holds."""

    folder: Path
    subfolders: list[str]  # As with `os.walk`, clear this list to skip them.
    files: list[str]


def find_split_in_name(path: Path) -> str | None:
    """Returns the split that `path.name` mentions, such as "valid" for dev-clean or devset.tsv."""
    # For example, "devset_2.tsv" gives "dev" and "tsv", and "traindata" gives "train".
    words = {word.removesuffix("set").removesuffix("data") for word in re.split("[^a-z]+", path.name.lower())}
    for split, split_words in _SPLIT_WORDS.items():
        if words & split_words:
            return split
    return None


def find_split_in_path(folder: Path) -> str | None:
    """Returns the split of the innermost folder in the path whose name mentions one."""
    for ancestor in (folder, *folder.parents):
        split = find_split_in_name(ancestor)
        if split is not None:
            return split
    return None


def find_splits_by_name(folder: Path) -> dict[str, list[Path]]:
    """Returns, for each split, the folder's manifests that are named for it, or else the subfolders that are."""
    children = list_children(folder)
    paths_by_split = {}
    for split in SPLITS:
        named = [path for path in children if find_split_in_name(path) == split]
        paths = select_best_manifests(named) or [path for path in named if path.is_dir()]
        if paths:
            paths_by_split[split] = paths
    return paths_by_split


def select_best_manifests(paths: list[Path]) -> list[Path]:
    """Returns the manifests among `paths` that have the most preferred format. `MANIFEST_PATTERNS` gives the order."""
    for pattern in MANIFEST_PATTERNS:
        matches = [path for path in paths if pattern.fullmatch(path.name) and path.is_file()]
        if matches:
            return matches
    return []


def has_manifest_name(path: Path) -> bool:
    """Returns whether the path is a file whose name could be a manifest's."""
    return bool(select_best_manifests([path]))


def has_shard_suffix(path: Path) -> bool:
    return path.suffix.lower() in SHARD_SUFFIXES


def list_children(folder: Path) -> list[Path]:
    """Returns the folder's files and subfolders in order, without hidden ones."""
    return sorted(path for path in folder.iterdir() if _is_visible(path.name))


def walk(top: Path) -> Iterator[FolderListing]:
    """Yields `top` and each folder below it, in order of name, without hidden files.

    It follows links but visits no folder twice. It skips the output folders of training runs, which hold a run.json.
    """
    visited = set()
    for folder, subfolders, files in os.walk(top, followlinks=True, onerror=_raise):
        real_path = os.path.realpath(folder)
        if real_path in visited or "run.json" in files:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        yield FolderListing(Path(folder), subfolders, sorted(filter(_is_visible, files)))


def find_audio_files(top: Path) -> Iterator[Path]:
    """Yields the audio files in and below a folder."""
    for folder, _, files in walk(top):
        yield from (folder / name for name in files if name.lower().endswith(AUDIO_SUFFIXES))


def compute_tree_stamp(top: Path) -> str:
    """Returns a hash that changes when a data file below `top` is added or removed, or a transcript is edited.

    Only the names of other data files are hashed. A manifest or a shard gets a stamp of its own when it is read.
    """
    data_suffixes = AUDIO_SUFFIXES + SHARD_SUFFIXES + FOLDER_MANIFESTS
    digest = hashlib.sha256()
    for folder, _, files in walk(top):
        for name in files:
            if name.lower().endswith(TRANSCRIPT_SUFFIXES):
                path = folder / name
                if path.exists():  # It may be a broken link.
                    status = path.stat()
                    digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}\0"))
            # A manifest such as train.csv matters only directly in `top`. In subfolders, folders.py reads no
            # manifests but the `FOLDER_MANIFESTS`.
            elif name.lower().endswith(data_suffixes) or (folder == top and has_manifest_name(folder / name)):
                digest.update(os.fsencode(f"{folder}/{name}\0"))
    return digest.hexdigest()


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _raise(error: OSError) -> None:
    """Makes `os.walk` fail on a folder that it cannot list. By default it would silently skip that folder."""
    raise error
