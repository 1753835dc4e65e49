"""Records which manifest indexes a run has used. An index is the cached, parsed form of a manifest.

A resume opens the same indexes again, so that its batches do not change if audio files were added or deleted since.
"""

import json
import logging
from collections.abc import Iterable

from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import disk

logger = logging.getLogger(__name__)


def read_index_names(run: RunDir) -> list[str]:
    """Returns the names of the run's index folders in the cache, or an empty list if they cannot be read."""
    try:
        return json.loads(run.indexes_file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:  # very deeply nested JSON raises RecursionError
        logger.debug("Cannot read %s, so no index is preferred: %s", run.indexes_file, error)
        return []


def write_index_names(run: RunDir, names: Iterable[str]) -> None:
    disk.write_file(run.indexes_file, json.dumps(sorted(set(names))).encode() + b"\n")
