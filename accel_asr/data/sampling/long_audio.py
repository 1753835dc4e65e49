"""Cuts long recordings at their pauses into pieces that a model can decode.

Only the audio of one piece is in memory at a time, however long the recording is.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.utterance import Utterance

_FRAME_SECONDS = 0.01
# Loudness is averaged over this many frames, or 0.3 s. The short silence inside a "p" or a "t" fills only a part of
# that, so a real pause comes out quieter.
_SMOOTHING_FRAMES = 30
# This much audio is read past the maximum length of a piece, so that the last possible cuts have audio on both sides.
_LOOKAHEAD_SECONDS = 0.2
# Two rules of thumb that keep a cut from leaving a tiny piece.
_MIN_PIECE_SHARE = 1 / 3  # each piece but the last has at least this share of the maximum length
_MIN_LAST_PIECE_SECONDS = 0.5  # no cut is closer than this to the end of the utterance


@dataclass(frozen=True)
class Pieces:
    """A corpus whose long recordings are cut into pieces, and the way back from each piece to its recording."""

    corpus: Corpus  # one row for each piece, in order. An utterance that is short enough is one piece.
    owners: list[int]  # for each piece, the row of the original corpus that it comes from
    partial: frozenset[int]  # the rows of `corpus` that were cut from an utterance, and so have no transcript
    failures: list[str]  # a message for each long recording that could not be read, and so has no pieces

    @classmethod
    def cut(
        cls,
        corpus: Corpus,
        max_whole_seconds: float,
        max_piece_seconds: float,
        before_cutting: Callable[[], object] = lambda: None,
    ) -> "Pieces":
        """Cuts each utterance that is longer than `max_whole_seconds` into pieces of at most `max_piece_seconds`.

        Cutting decodes the whole recording, which is slow. So `before_cutting` is called before each recording, and
        may raise an exception to stop early.
        """
        utterances: list[Utterance] = []
        lengths: list[float] = []
        owners: list[int] = []
        partial: set[int] = set()
        failures = []
        for row, (utterance, seconds) in enumerate(corpus):
            pieces = [(utterance, seconds)]
            if seconds > max_whole_seconds:
                before_cutting()
                try:
                    pieces = _cut_at_pauses(utterance, seconds, max_piece_seconds)
                except audio_io.AudioError as error:
                    failures.append(str(error))
                    continue
                partial.update(range(len(utterances), len(utterances) + len(pieces)))
            for piece, piece_seconds in pieces:
                utterances.append(piece)
                lengths.append(piece_seconds)
                owners.append(row)
        return cls(Corpus(utterances, np.array(lengths)), owners, frozenset(partial), failures)


def _cut_at_pauses(utterance: Utterance, seconds: float, max_seconds: float) -> list[tuple[Utterance, float]]:
    """Returns consecutive pieces of at most `max_seconds` that cover the utterance, each with its length."""
    sample_rate = audio_io.measure(utterance).rate  # the file's own, since finding pauses needs no resampling
    start = utterance.offset or 0.0
    end = start + seconds
    pieces = []
    while end - start > max_seconds:
        ahead = replace(utterance, offset=start, duration=min(max_seconds + _LOOKAHEAD_SECONDS, end - start))
        earliest_cut = max_seconds * _MIN_PIECE_SHARE
        # The cut is rounded to a frame, so one frame of margin keeps the piece within `max_seconds`.
        latest_cut = min(max_seconds - _FRAME_SECONDS, end - start - _MIN_LAST_PIECE_SECONDS)
        length = _find_quietest_time(audio_io.load(ahead, sample_rate), sample_rate, earliest_cut, latest_cut)
        pieces.append((start, length))
        start += length
    pieces.append((start, end - start))
    return [(replace(utterance, target="", offset=offset, duration=length), length) for offset, length in pieces]


def _find_quietest_time(wave: audio_io.Wave, sample_rate: int, earliest: float, latest: float) -> float:
    """Returns the time between `earliest` and `latest`, in seconds, around which the audio is quietest.

    Of several equally quiet times, as in digital silence, it returns the last.
    """
    frame_samples = round(_FRAME_SECONDS * sample_rate)
    frame_count = len(wave) // frame_samples
    frames = wave[: frame_count * frame_samples].reshape(-1, frame_samples)
    weights = np.hanning(_SMOOTHING_FRAMES + 1)  # an odd length centres the weights on a frame
    # Near either end, some weights fall outside the audio. Dividing by the rest keeps the ends from seeming quiet.
    weight_inside = np.convolve(np.ones(frame_count), weights, "same")
    loudness = np.convolve(frames.std(axis=1, dtype=np.float64), weights, "same") / weight_inside
    first_frame = min(round(earliest * sample_rate / frame_samples), frame_count - 1)
    last_frame = min(round(latest * sample_rate / frame_samples), frame_count - 1)
    backwards = loudness[first_frame : last_frame + 1][::-1]  # reversed, because argmin returns the first minimum
    quietest_frame = last_frame - int(backwards.argmin())
    return quietest_frame * frame_samples / sample_rate
