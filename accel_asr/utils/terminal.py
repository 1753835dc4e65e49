"""Prints results, warnings and progress for the user. Diagnostics for developers go through `logging` instead."""

import contextlib
import sys
import time

from accel_asr.utils.text import format_audio_length, printable

_PROGRESS_INTERVAL_SECONDS = 10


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


class Progress:
    """Says every few seconds how much of some audio has been worked through, and how long the rest may take."""

    def __init__(self, activity: str, total_seconds: float, is_shown: bool) -> None:
        """`activity` is a word such as "Decoding". Under a launcher, only the main rank's progress `is_shown`."""
        self._activity = activity
        self._total_seconds = total_seconds
        self._is_shown = is_shown
        self._done_seconds = 0.0
        self._started_at = self._shown_at = time.monotonic()

    def announce(self) -> "Progress":
        """Says that the work begins, and returns this object."""
        if self._is_shown and self._total_seconds:
            show_progress(f"{self._activity} {format_audio_length(self._total_seconds)} of audio")
        return self

    def advance(self, seconds: float) -> None:
        self._done_seconds += seconds
        now = time.monotonic()
        is_under_way = 0 < self._done_seconds < self._total_seconds
        if self._is_shown and is_under_way and now > self._shown_at + _PROGRESS_INTERVAL_SECONDS:
            self._shown_at = now
            share = self._done_seconds / self._total_seconds
            seconds_left = (now - self._started_at) * (1 - share) / share
            show_progress(f"{self._activity}: {share:.0%}, about {format_audio_length(seconds_left)} left")
