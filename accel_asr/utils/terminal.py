"""Prints results, warnings and progress for the user. Diagnostics for developers go through `logging` instead."""

import contextlib
import sys

from accel_asr.utils.text import printable


def show(text: str, error: bool = False) -> None:
    """Prints a line to standard output, or with `error` to standard error.

    Control characters, and characters that the stream cannot encode, are printed as escapes. A failure to write is
    ignored, because a closed pipe or a full disk must not end a run.
    """
    with contextlib.suppress(OSError):
        stream = sys.stderr if error else sys.stdout
        encoding = stream.encoding or "utf-8"
        encodable_text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(encodable_text, file=stream, flush=True)


def show_warning(text: str) -> None:
    show(f"Warning: {text}", error=True)


def show_progress(text: str) -> None:
    """Prints a line about progress to standard error, so that standard output holds only results."""
    show(text, error=True)
