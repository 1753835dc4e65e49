"""Joins the transcripts of the pieces that a recording was decoded in. A short recording is a single piece."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from accel_asr import scoring
from accel_asr.models.transcript import Transcript, Word

_TIME_DIGITS = 3  # times are given to the millisecond


class DecodedPiece(NamedTuple):
    """A piece of a recording, and what the family's `decode` returned for it."""

    offset: float  # where the piece starts in its audio file, in seconds
    seconds: float
    hypothesis: str | Transcript


def join_pieces(pieces: Sequence[DecodedPiece]) -> Transcript:
    """Returns the transcript of a recording from its pieces in order, with times from the start of the audio file.

    The confidence is the mean over the pieces that have one, weighted by their numbers of words.
    """
    transcripts = [_shift_times(piece) for piece in pieces]
    return Transcript(
        text=scoring.join(transcript.text for transcript in transcripts),
        segments=[segment for transcript in transcripts for segment in transcript.segments],
        words=[word for transcript in transcripts for word in transcript.words],
        confidence=_mean_confidence(transcripts),
        is_cut_off=any(transcript.is_cut_off for transcript in transcripts),
    )


def _shift_times(piece: DecodedPiece) -> Transcript:
    """Returns the piece's transcript, timed from the start of the file. A text without segments becomes one segment."""
    transcript = Transcript(piece.hypothesis) if isinstance(piece.hypothesis, str) else piece.hypothesis
    segments = transcript.segments
    if transcript.words and not segments:
        segments = [(transcript.words[0].start, transcript.words[-1].end, transcript.text)]
    elif transcript.text and not segments:
        segments = [(0.0, piece.seconds, transcript.text)]

    def shift(time: float) -> float:
        return round(piece.offset + float(time), _TIME_DIGITS)

    return replace(
        transcript,
        segments=[(shift(start), shift(end), text) for start, end, text in segments],
        words=[Word(word.word, shift(word.start), shift(word.end), word.confidence) for word in transcript.words],
    )


def _mean_confidence(transcripts: Sequence[Transcript]) -> float | None:
    confidences = [transcript.confidence for transcript in transcripts if transcript.confidence is not None]
    if len(confidences) <= 1:
        return confidences[0] if confidences else None
    weights = [max(len(transcript.words), 1) for transcript in transcripts if transcript.confidence is not None]
    return statistics.fmean(confidences, weights)
