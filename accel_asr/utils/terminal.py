"""Prints results, warnings and progress for the user."""

import contextlib
import sys

from accel_asr.utils.text import printable


def show(text: str, error: bool = False) -> None:
    """A closed pipe or a full disk under the output must not end a run."""
    with contextlib.suppress(OSError):
        stream = sys.stderr if error else sys.stdout
        encoding = stream.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show_warning(text: str) -> None:
    show(f"Warning: {text}", error=True)


def show_progress(text: str) -> None:
    show(text, error=True)
