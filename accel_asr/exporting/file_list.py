"""The list of an export's files, with their checksums.

A later export may replace a folder only if it holds nothing but the unchanged files of an earlier export. The list
tells which files those are.
"""

import json
import logging
from pathlib import Path

from accel_asr.utils import disk

logger = logging.getLogger(__name__)

LIST_FILE = "accel-asr-export.json"


def write_file_list(folder: Path, format_name: str) -> None:
    """Lists every file in the folder. Call this after all other files are written."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): disk.sha256(path) for path in paths}
    # "files" repeats the names in "checksums", because release 0.1.0 reads and writes only "files".
    listing = {"format": format_name, "files": list(checksums), "checksums": checksums}
    (folder / LIST_FILE).write_text(json.dumps(listing, indent=1))


def find_unchanged_files(folder: Path) -> list[Path]:
    """Returns the files that an earlier export wrote into the folder and that nobody has changed, with the list itself.

    The result is empty if the folder has no valid list.
    """
    list_file = folder / LIST_FILE
    try:
        listing = json.loads(list_file.read_bytes())
        checksums = dict(listing.get("checksums", {}))
        names = [name for name in listing["files"] if (folder / name).is_file()]
        list_mtime_ns = list_file.stat().st_mtime_ns
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        logger.debug("%s holds no earlier export: %r", folder, error)
        return []

    def is_unchanged(name: str) -> bool:
        if name in checksums:
            return disk.sha256(folder / name) == checksums[name]
        # Release 0.1.0 stored no checksums. It wrote the list last, so a file that is newer has been changed.
        return (folder / name).stat().st_mtime_ns <= list_mtime_ns

    return [list_file, *(folder / name for name in names if is_unchanged(name))]
