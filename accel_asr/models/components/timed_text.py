"""Turns tokens with times and probabilities into a transcript, with the times and the confidence of its words."""

import math
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from accel_asr.models.transcript import Transcript, Word
from accel_asr.scoring.unspaced import find_words

# Returns the text of some token ids, without special tokens.
Detokenizer = Callable[[list[int]], str]


class TimedToken(NamedTuple):
    """A token, with its times in seconds."""

    id: int
    start: float
    end: float
    log_prob: float


def to_transcript(tokens: Sequence[TimedToken], detokenize: Detokenizer, seconds: float) -> Transcript:
    """Returns the transcript of audio that lasts `seconds`.

    A word's confidence is the product of its tokens' probabilities. The transcript's is the mean over its words, which
    estimates the share of them that is right.
    """
    token_ids = [token.id for token in tokens]
    text = " ".join(detokenize(token_ids).split())
    writers = _find_writers(token_ids, detokenize, text)
    # Doubt about a comma is no doubt about the word before it.
    is_punctuation = [False] * len(tokens)
    for writer in writers.values():
        is_punctuation[writer.start : writer.stop] = [True] * len(writer)
    for position, writer in writers.items():
        if _is_spoken(text[position]):
            is_punctuation[writer.start : writer.stop] = [False] * len(writer)

    spans = find_words(text)
    next_words_tokens = [writers[start].start for start, _ in spans[1:]] + [len(tokens)]
    words = []
    for (start, end), next_word_token in zip(spans, next_words_tokens, strict=False):
        # Punctuation is written some time before or after the word, so only its spoken characters give its times.
        spoken = [position for position in range(start, end) if _is_spoken(text[position])] or [start, end - 1]
        first_token = writers[spoken[0]][0]
        last_token = writers[spoken[-1]][-1]
        # A token without text, such as a space or the end token, counts towards the word before it.
        following = [index for index in range(last_token + 1, next_word_token) if not is_punctuation[index]]
        log_prob = sum(tokens[index].log_prob for index in [*range(first_token, last_token + 1), *following])
        start_time = min(max(tokens[first_token].start, 0.0), seconds)
        end_time = min(max(tokens[last_token].end, start_time), seconds)
        words.append(Word(text[start:end], start_time, end_time, math.exp(min(log_prob, 0.0))))
    confidence = statistics.fmean(word.confidence or 0.0 for word in words) if words else None
    return Transcript(text, words=words, confidence=confidence)


def _find_writers(token_ids: list[int], detokenize: Detokenizer, text: str) -> dict[int, range]:
    """Returns the indices of the tokens that wrote each character of the text, by its position. Spaces have none.

    That is usually one token. A token may also hold only some bytes of a character, and then decodes to other text on
    its own. Such tokens are decoded together with the next ones, until the result is what the text has.
    """
    positions = [position for position, character in enumerate(text) if character != " "]
    characters = text.replace(" ", "")
    writers: dict[int, range] = {}
    first_pending = 0
    for index in range(len(token_ids)):
        piece = "".join(detokenize(token_ids[first_pending : index + 1]).split())
        written = len(writers)
        if characters.startswith(piece, written):
            writers.update(dict.fromkeys(positions[written : written + len(piece)], range(first_pending, index + 1)))
            first_pending = index + 1
    rest = range(min(first_pending, len(token_ids) - 1), len(token_ids))
    return writers | dict.fromkeys(positions[len(writers) :], rest)


def _is_spoken(character: str) -> bool:
    """Returns whether the character is a letter, a digit, or a mark such as the vowel sign of an Indic script."""
    return unicodedata.category(character)[0] in "LNM"
