"""Parses and formats clock times like 1:02:03.5, as CSV files, subtitles and the tags of video files write them."""

import re

# A regular expression, without groups, for use inside larger ones.
CLOCK = (
    r"(?:\d{1,4}:[0-5]?\d|\d{1,4})"  # hours and minutes, or only minutes, which may then exceed 59
    r":[0-5]?\d"  # seconds
    r"(?:[.,]\d{1,20})?"  # their fraction, after a point or a comma
)

_CLOCK_PATTERN = re.compile(CLOCK)


def clock_seconds(text: str) -> float | None:
    """Returns the seconds of a clock time like "1:02:03.5" or "02:03,5", or None for any other text."""
    if not _CLOCK_PATTERN.fullmatch(text):
        return None
    fields = text.replace(",", ".").split(":")
    if len(fields) == 2:
        fields.insert(0, "0")
    hours, minutes, seconds = fields
    return int(hours) * 3600 + int(minutes) * 60 + float(seconds)


def format_clock(seconds: float) -> str:
    """Returns a time such as "1:02:03.5", or "2:03.5" within the first hour."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{tenths / 10:04.1f}" if hours else f"{minutes}:{tenths / 10:04.1f}"
