"""Clock times, as tables, subtitles and video files write them."""

import re

# Hours are optional. Without them, the minutes may pass 59.
CLOCK = r"(?:\d{1,4}:[0-5]?\d|\d{1,4}):[0-5]?\d(?:[.,]\d{1,20})?"

_CLOCK = re.compile(CLOCK)


def clock_seconds(text: str) -> float | None:
    """The seconds of `1:02:03.5` or `02:03,5`. None for any other text."""
    if not _CLOCK.fullmatch(text):
        return None
    *hours, minutes, seconds = text.replace(",", ".").split(":")
    return sum(map(int, hours)) * 3600 + int(minutes) * 60 + float(seconds)
