"""Turns the tokens that a search has found into a transcript, with the times and the confidence of its words."""

import math
import statistics
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer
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
    pieces = _decode_each(tokens, tokenizer.backend_tokenizer)
    text = "".join(pieces)
    owners = [index for index, piece in enumerate(pieces) for _ in piece]  # the token that wrote each character
    words = []
    for start, end in _find_words(text):
        # Punctuation is written some time after the word, so the word's last spoken character gives its end.
        spoken = [position for position in range(start, end) if _is_spoken(text[position])] or [end - 1]
        last_spoken = tokens[owners[spoken[-1]]]
        word_tokens = tokens[owners[start] : owners[end - 1] + 1]
        frames = (word_tokens[0].frame, last_spoken.frame + max(last_spoken.duration, 1))
        start_time, end_time = (min(frame * frame_seconds, seconds) for frame in frames)
        words.append(Word(text[start:end], start_time, end_time, _confidence(word_tokens)))
    return Transcript(" ".join(text.split()), words=words, confidence=_confidence(tokens) if words else None)


def _decode_each(tokens: Sequence[Token], backend: Tokenizer) -> list[str]:
    """Returns the text that each token adds."""
    stream = DecodeStream(skip_special_tokens=True)
    pieces = [stream.step(backend, token.id) or "" for token in tokens]
    if pieces:  # the stream holds back an end that looks like the first bytes of a character
        pieces[-1] += backend.decode([token.id for token in tokens])[sum(map(len, pieces)) :]
    return pieces


def _find_words(text: str) -> list[tuple[int, int]]:
    """Returns where each word starts and ends. In a script without spaces, a word is a letter with its marks."""
    spans: list[tuple[int, int]] = []
    for unit in find_mixed_units(text):
        start, end = unit.span()
        if spans and spans[-1][1] == start and not any(map(str.isalnum, unit[0])):
            start, _ = spans.pop()
        spans.append((start, end))
    return spans


def _is_spoken(character: str) -> bool:
    """Returns whether the character is a letter, a digit, or a mark such as the vowel sign of an Indic script."""
    return unicodedata.category(character)[0] in "LNM"


def _confidence(tokens: Sequence[Token]) -> float:
    return math.exp(statistics.fmean(token.score for token in tokens))
