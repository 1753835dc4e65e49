"""Finds the pause between each two words that a model heard.

A gap between two words need not be silent. Many models mark only the start of a word, and any model may miss one.
So a pause is the part of the gap in which the voice activity detector hears nothing either.
"""

import bisect
import itertools
from collections.abc import Sequence

from accel_asr.data.audio.vad import TimeRange
from accel_asr.models.transcript import Word

# Over music or other voices, the detector may never fall silent. A gap then counts without this much at each end.
_MAX_UNMARKED_SECONDS = 0.25


def find_pauses(words: Sequence[Word], speech: Sequence[TimeRange], recording: TimeRange) -> list[TimeRange]:
    """Returns the pause before each word, and the one after the last. Where there is none, it has no length."""
    edges = [recording[0], *(time for word in words for time in (word.start, word.end)), recording[1]]
    speech_edges = [-float("inf"), *itertools.chain.from_iterable(speech), float("inf")]
    silence_starts = speech_edges[::2]
    silence_ends = speech_edges[1::2]
    pauses = []
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        middle = (start + end) / 2
        nearby = range(bisect.bisect_right(silence_ends, start), bisect.bisect_left(silence_starts, end))
        silences = [(max(silence_starts[index], start), min(silence_ends[index], end)) for index in nearby]
        guess = (min(start + _MAX_UNMARKED_SECONDS, middle), max(end - _MAX_UNMARKED_SECONDS, middle))
        pauses.append(max((silence for silence in silences if length_of(silence) > 0), key=length_of, default=guess))
    return pauses


def length_of(times: TimeRange) -> float:
    return times[1] - times[0]
