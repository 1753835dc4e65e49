"""The result of decoding one recording: its text, with times and confidence where the model gives them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Word(NamedTuple):
    """One decoded word."""

    word: str
    start: float  # in seconds from the start of the audio
    end: float
    confidence: float | None = None  # from 0 to 1


@dataclass(frozen=True)
class Transcript:
    """What `Model.transcribe` returns. A family's `decode` may return it in place of a plain string.

    All times are in seconds from the start of the audio. Long audio is decoded in pieces, so a family counts from the
    start of the wave that it was given, and the caller shifts the times.
    """

    text: str
    segments: Sequence[tuple[float, float, str]] = field(default_factory=list)  # each is (start, end, text)
    words: Sequence[Word] = field(default_factory=list)
    confidence: float | None = None  # of the whole text, from 0 to 1
    is_cut_off: bool = False  # whether the decoder had to be stopped, as in a repetition loop
