"""Looks for the folder that a manifest's relative paths were meant to start in.

That folder is called the root. It is the manifest's own folder, unless the job sets `data.audio_root`.
"""

import os
from functools import lru_cache
from pathlib import Path

_USUAL_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio", "audios", "data")
_MAX_SUBFOLDERS = 50  # Bounds the search, since each missing file is looked for in each of these folders.

# `Path.exists` raises on a name that is too long, and any text in a manifest may be tried as a path.
path_exists = os.path.exists


def list_subfolders(parent: Path) -> list[Path]:
    """Returns the first few visible folders in `parent`, links included. The usual names for audio come first."""
    try:
        return _scan_subfolders(parent, parent.stat().st_mtime_ns)
    except OSError:
        return []


@lru_cache(maxsize=16)
def _scan_subfolders(parent: Path, modified_ns: int) -> list[Path]:
    """Lists the folders. The result is cached, since every row with missing audio asks for it.

    `modified_ns` is only part of the cache's key, so that the folder is listed again once it has changed.
    """
    with os.scandir(parent) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    names.sort(key=lambda name: (name not in _USUAL_AUDIO_FOLDERS, name))
    return [parent / name for name in names[:_MAX_SUBFOLDERS]]


def list_likely_roots(manifest: Path) -> list[Path]:
    """Returns the folders above the manifest, the working directory, and the folders beside the manifest.

    Data preparation recipes write paths that are relative to the folder in which they ran, which may be any of these.
    """
    ancestors = manifest.absolute().parents
    return [*ancestors, Path.cwd(), *list_subfolders(ancestors[0])]


def find_other_root(source: str, root: Path, manifest: Path) -> Path | None:
    """Returns a folder that holds the relative path `source`, if `root` does not hold it. Otherwise returns None."""
    if Path(source).is_absolute() or path_exists(root / source):
        return None
    for folder in list_likely_roots(manifest):
        if path_exists(folder / source):
            return folder
    return None
