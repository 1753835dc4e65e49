"""Turns the tokens that a search has found into a transcript, with the times and the confidence of its words."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from accel_asr.models.transcript import Transcript, Word
from accel_asr.scoring.unspaced import find_mixed_units


class Token(NamedTuple):
    """A token that a transducer has written."""

    id: int
    frame: int  # the frame on which it was written
    duration: int  # in frames, as a TDT model predicts it. It is 0 for RNN-T.
    score: float  # the log-probability of the token, without that of the duration


def to_transcript(tokens: Sequence[Token], tokenizer: Any, frame_seconds: float, seconds: float) -> Transcript:
    """Returns the transcript of audio that lasts `seconds`. Special tokens are left out.

    A confidence is the geometric mean of the tokens' probabilities.
    """
    stream = DecodeStream(skip_special_tokens=True)
    pieces = [stream.step(tokenizer.backend_tokenizer, token.id) or "" for token in tokens]
    text = "".join(pieces)
    owners = [index for index, piece in enumerate(pieces) for _ in piece]  # the token that wrote each character

    words = []
    for unit in find_mixed_units(text):
        first = owners[unit.start()]
        last = owners[unit.end() - 1]
        # Punctuation is written some time after the word, so the word's last letter or digit gives its end.
        spoken = [owners[position] for position in range(*unit.span()) if text[position].isalnum()] or [last]
        end_frame = tokens[spoken[-1]].frame + max(tokens[spoken[-1]].duration, 1)
        start = tokens[first].frame * frame_seconds
        end = end_frame * frame_seconds
        words.append(Word(unit[0], min(start, seconds), min(end, seconds), _confidence(tokens[first : last + 1])))
    return Transcript(" ".join(text.split()), words=words, confidence=_confidence(tokens) if words else None)


def _confidence(tokens: Sequence[Token]) -> float:
    return math.exp(statistics.fmean(token.score for token in tokens))
