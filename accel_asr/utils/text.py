"""Formats counts, lists and untrusted text for the messages that users see."""

import re
from collections.abc import Iterable

_UNPRINTABLE_CHARACTER = re.compile(
    "["
    "\x00-\x08\x0b-\x1f\x7f-\x9f"  # control characters, except the tab and the newline
    "\u202a-\u202e\u2066-\u2069"  # controls that change the direction of the text
    "\ud800-\udfff"  # lone surrogates, as in a file name that is not UTF-8
    "]"
)


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that a transcript or path cannot drive a terminal."""
    # `ascii` gives an escape such as '\x1b', with quotes around it.
    return _UNPRINTABLE_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)


def format_list(items: Iterable[object], max_items: int = 5) -> str:
    """Returns the first `max_items` items, and how many more there are, as in "a, b, c and 4 more"."""
    names = [str(item) for item in items]
    listed = ", ".join(names[:max_items])
    if len(names) > max_items:
        return f"{listed} and {len(names) - max_items} more"
    return listed


def format_count(number: int, noun: str) -> str:
    """Returns a number and a noun with a regular plural, as in "1 row", "1,200 rows" and "2 batches"."""
    if number == 1:
        return f"{number} {noun}"
    plural_ending = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number:,} {noun}{plural_ending}"


def format_audio_length(seconds: float) -> str:
    """Returns a length such as "4.2 s", "12.5 min" or "3.1 h"."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"
