"""Joins the transcripts of the pieces that a recording was decoded in. A short recording is a single piece."""

from collections.abc import Sequence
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

    The confidence is the mean over the pieces that have one, weighted by their lengths.
    """
    transcripts = [_shift_times(piece) for piece in pieces]
    return Transcript(
        text=scoring.join(transcript.text for transcript in transcripts),
        segments=[segment for transcript in transcripts for segment in transcript.segments],
        words=[word for transcript in transcripts for word in transcript.words],
        confidence=_mean_confidence(pieces, transcripts),
    )


def _shift_times(piece: DecodedPiece) -> Transcript:
    """Returns the piece's transcript, timed from the start of the file. A text without segments becomes one segment."""
    transcript = Transcript(piece.hypothesis) if isinstance(piece.hypothesis, str) else piece.hypothesis
    segments = transcript.segments
    if transcript.text and not segments:
        segments = [(0.0, piece.seconds, transcript.text)]

    def shift(time: float) -> float:
        return round(piece.offset + float(time), _TIME_DIGITS)

    return Transcript(
        text=transcript.text,
        segments=[(shift(start), shift(end), text) for start, end, text in segments],
        words=[Word(word.word, shift(word.start), shift(word.end), word.confidence) for word in transcript.words],
        confidence=transcript.confidence,
    )


def _mean_confidence(pieces: Sequence[DecodedPiece], transcripts: Sequence[Transcript]) -> float | None:
    weighted = [
        (piece.seconds, transcript.confidence)
        for piece, transcript in zip(pieces, transcripts, strict=True)
        if transcript.confidence is not None
    ]
    total_seconds = sum(seconds for seconds, _ in weighted)
    if not total_seconds:
        return None
    return sum(seconds / total_seconds * confidence for seconds, confidence in weighted)
