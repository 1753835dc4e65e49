"""The file in which `label` keeps its finished work, so that it continues after a stop.

It lies beside the manifest. Each line after the first is a key and a value in JSON. A key is a hash of all that the
value depends on, such as the audio file and the model, so a value is never used for anything else.
"""

import fcntl
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from accel_asr.errors import UserError
from accel_asr.run_dir import outputs
from accel_asr.utils import disk

logger = logging.getLogger(__name__)

_HEADER = b"accel-asr label, journal 1"
_KEY_LENGTH = 32


def journal_path(manifest: Path) -> Path:
    return manifest.with_name(f"{manifest.name}.journal")


def make_key(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:_KEY_LENGTH]


class Journal:
    """An open journal, which only the main rank has."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self) -> dict[str, Any]:
        """Returns the stored values by their keys. A line that a kill has damaged is skipped."""
        self._file.seek(len(_HEADER) + 1)
        values = {}
        for line in self._file:
            try:
                key, value = json.loads(line)
                values[key] = value
            except (ValueError, TypeError):
                logger.debug("Skipping a damaged line of the journal.")
        return values

    def append(self, values: Mapping[str, Any]) -> None:
        # Each entry starts with its line break, so that it never continues a line that a kill has cut short.
        self._file.write("".join(f"\n{json.dumps(entry)}" for entry in values.items()).encode())
        self._file.flush()


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Opens or creates a journal, and locks it. A file of the user's with that name is refused."""
    if not _is_journal(path):
        outputs.claim_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            with disk.if_supported():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another `accel-asr label` is using {path}. Wait for it, or give another -o.") from None
        if not file.tell():
            file.write(_HEADER)
            file.flush()
        yield Journal(file)


def _is_journal(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER
