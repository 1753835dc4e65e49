"""Cutting long recordings at their pauses, for decoding. Only one piece's audio is in memory at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.utterance import Utterance

_FRAME_SECONDS = 0.01
_PAUSE_FRAMES = 30  # longer than the closure of a stop consonant, so that a real pause is quieter
_SHORTEST_SHARE = 1 / 3  # of the longest piece
_SHORTEST_END_SECONDS = 0.5


def quietest_moment(wave: audio_io.Wave, rate: int, earliest: float, latest: float) -> float:
    """The middle of the quietest stretch between two times, in seconds. Of equal ones, as in silence, the last."""
    hop = round(_FRAME_SECONDS * rate)
    frames = wave[: len(wave) // hop * hop].reshape(-1, hop)
    weights = np.hanning(_PAUSE_FRAMES + 1)
    inside = np.convolve(np.ones(len(frames)), weights, "same")
    loudness = np.convolve(frames.std(axis=1, dtype=np.float64), weights, "same") / inside
    first, last = (min(round(seconds * rate / hop), len(frames) - 1) for seconds in (earliest, latest))
    return (last - int(loudness[first : last + 1][::-1].argmin())) * hop / rate


def _spans(utterance: Utterance, seconds: float, rate: int, longest: float) -> Iterator[tuple[float, float]]:
    start, end = utterance.offset or 0.0, (utterance.offset or 0.0) + seconds
    while end - start > longest:
        # A little more than a piece, so that the last candidates are judged by both their sides.
        wave = audio_io.load(replace(utterance, offset=start, duration=min(longest + 0.2, end - start)), rate)
        latest = min(longest - _FRAME_SECONDS, end - start - _SHORTEST_END_SECONDS)
        length = quietest_moment(wave, rate, longest * _SHORTEST_SHARE, latest)
        yield start, length
        start += length
    yield start, end - start


@dataclass(frozen=True)
class Pieces:
    corpus: Corpus  # each recording's pieces, in order; one that is short enough is its own
    owners: list[int]  # for each piece, its row in the original corpus
    partial: frozenset[int]  # the pieces that are not a whole utterance, and so have no transcript
    failures: list[str]  # of long recordings that could not be read, and so have no pieces

    @classmethod
    def cut(
        cls, corpus: Corpus, longest_whole: float, longest_piece: float, between: Callable[[], object] = bool
    ) -> "Pieces":
        """Cutting decodes a whole recording, so `between` is called before each."""
        utterances, lengths, owners, partial = list[Utterance](), list[float](), list[int](), set[int]()
        failures = []
        for row, (utterance, seconds) in enumerate(corpus):
            parts = [(utterance, seconds)]
            if seconds > longest_whole:
                between()
                try:
                    spans = list(_spans(utterance, seconds, audio_io.measure(utterance)[1], longest_piece))
                except audio_io.AudioError as error:
                    failures.append(str(error))
                    continue
                parts = [(replace(utterance, target="", offset=at, duration=length), length) for at, length in spans]
                partial.update(range(len(owners), len(owners) + len(parts)))
            for part, length in parts:
                utterances.append(part)
                lengths.append(length)
                owners.append(row)
        return cls(Corpus(utterances, np.array(lengths)), owners, frozenset(partial), failures)
