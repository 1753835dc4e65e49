"""Looking through folders: what their files are, and which split a name belongs to."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

AUDIO_SUFFIXES: tuple[str, ...] = (
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".oga",
    ".opus",
    ".m4a",
    ".mp4",
    ".aac",
    ".webm",
    ".sph",
    ".aiff",
)
AUDIO_SUFFIXES += (".aif", ".amr", ".au", ".caf", ".mka", ".mkv", ".mov", ".wma", ".wv")
STAMP = "tree:"  # before a folder's name among the stamps of a reading
SUBTITLE_SUFFIXES = (".srt", ".vtt")
TEXT_SUFFIXES = (".txt", ".lab", *SUBTITLE_SUFFIXES)
SHARD_SUFFIXES = (".parquet", ".tar")
OWN_MANIFESTS = (
    *("wav.scp", "manifest.jsonl", "metadata.csv", "metadata.jsonl", "metadata.parquet", "metadata.tsv"),
    "tarred_audio_manifest.json",
)

# Where a folder has the same data in several forms, the first that it has is taken.
_MANIFEST_KINDS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r".*cuts.*\.jsonl?(\.gz)?",
        r"(?!.*recordings).*\.jsonl(\.gz)?",
        r".*\.(tsv|csv)(\.gz)?",
        r"(?!.*(recordings|config|_info|_dict)).*\.(json(\.gz)?|list)",
        r".*wav\.scp",
        r".*\.(parquet|tar)",
    )
]
SPLIT_WORDS = {
    "test": {"test", "testing", "eval", "evaluation"},
    "valid": {"valid", "validation", "val", "dev", "development"},
    "train": {"train", "training", "fit"},
}


def split_of(path: Path) -> str | None:
    words = {word.removesuffix("set").removesuffix("data") for word in re.split("[^a-z]+", path.name.lower())}
    return next((split for split, names in SPLIT_WORDS.items() if words & names), None)


def split_along(folder: Path) -> str | None:
    """Of the innermost folder that is named for one."""
    return next(filter(None, map(split_of, (folder, *folder.parents))), None)


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_shown(path.name))


def manifests_among(paths: list[Path]) -> list[Path]:
    """Those of the best kind."""
    kinds = ([path for path in paths if kind.fullmatch(path.name) and path.is_file()] for kind in _MANIFEST_KINDS)
    return next(filter(None, kinds), [])


def all_manifests(paths: list[Path]) -> list[Path]:
    return [path for path in paths if manifests_among([path])]


def splits_in(folder: Path) -> dict[str, list[Path]]:
    """The manifests, or else the folders, that are named for a split."""
    splits, paths = {}, children(folder)
    for split in reversed(SPLIT_WORDS):
        named = [path for path in paths if split_of(path) == split]
        if found := manifests_among(named) or [path for path in named if path.is_dir()]:
            splits[split] = found
    return splits


def walk(top: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """In the order of the names, through links but not in circles, and around runs."""
    seen = set()
    for folder, folders, files in os.walk(top, followlinks=True, onerror=_raise):
        if (real := os.path.realpath(folder)) in seen or "run.json" in files:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_shown, folders))
        yield Path(folder), folders, sorted(filter(_is_shown, files))


def _raise(error: OSError) -> None:
    raise error


def tree_stamp(top: Path) -> str:
    """Changes when a file that could be data comes or goes, or a transcript is edited."""
    digest = hashlib.sha256()
    for folder, _, files in walk(top):
        for name in files:
            if name.lower().endswith(TEXT_SUFFIXES) and (path := folder / name).exists():
                status = path.stat()
                digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}\0"))
            elif name.lower().endswith(AUDIO_SUFFIXES + SHARD_SUFFIXES + OWN_MANIFESTS) or (
                folder == top and manifests_among([folder / name])
            ):
                digest.update(os.fsencode(f"{folder}/{name}\0"))
    return digest.hexdigest()
