"""Greedy search and prefix beam search over the output of a CTC model whose blank is token 0.

Both take `log_probs` of shape (batch, frames, vocabulary size), and each row's number of frames in `lengths`.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from accel_asr.models.components.vocabulary import BLANK

Tokens = tuple[int, ...]

_LOG_ZERO = -math.inf
# To save time, beam search skips a token whose log-probability is more than this below the best token of its frame.
# The value is a rule of thumb: such a token is over 160,000 times less likely than the best.
_MAX_LOG_PROB_GAP = 12.0


class Hypothesis(NamedTuple):
    """A candidate transcript, without blanks, and the log of the summed probability of its alignments."""

    tokens: Tokens
    log_prob: float


def ctc_greedy(log_probs: Tensor, lengths: Sequence[int]) -> list[Tokens]:
    """Returns each row's best path, with repeated tokens merged and blanks removed."""
    hypotheses = []
    for path, length in zip(log_probs.argmax(-1).cpu(), lengths, strict=True):
        merged = path[:length].unique_consecutive()
        hypotheses.append(tuple(merged[merged != BLANK].tolist()))
    return hypotheses


def ctc_prefix_beam(log_probs: Tensor, lengths: Sequence[int], beam: int) -> list[list[Hypothesis]]:
    """Returns up to `beam` hypotheses for each row, best first. Each has the summed probability of its alignments."""
    best = log_probs.topk(min(beam + 1, log_probs.shape[-1]))  # one more than the beam, since one may be the blank
    scores = best.values.tolist()
    tokens = best.indices.tolist()
    return [_search_utterance(scores[row][:length], tokens[row][:length], beam) for row, length in enumerate(lengths)]


def _log_add(a: float, b: float) -> float:
    """Returns log(exp(a) + exp(b))."""
    high, low = (a, b) if a > b else (b, a)
    if low == _LOG_ZERO:
        return high
    return high + math.log1p(math.exp(low - high))


@dataclass(slots=True)
class _PrefixScore:
    """The log-probability of the alignments that spell a prefix, split by what their last frame holds."""

    ends_in_blank: float = _LOG_ZERO
    ends_in_token: float = _LOG_ZERO

    def total(self) -> float:
        return _log_add(self.ends_in_blank, self.ends_in_token)


_Prefixes = list[tuple[Tokens, _PrefixScore]]


def _search_utterance(frame_scores: list[list[float]], frame_tokens: list[list[int]], beam: int) -> list[Hypothesis]:
    """Searches one utterance, given the best tokens of each frame and their log-probabilities, best first."""
    prefixes: _Prefixes = [((), _PrefixScore(ends_in_blank=0.0))]
    for scores, tokens in zip(frame_scores, frame_tokens, strict=True):
        extended = _extend_by_frame(prefixes, scores, tokens)
        if extended:  # it is empty once every prefix has probability 0; the old ones then stay, to have a result
            prefixes = heapq.nlargest(beam, extended.items(), key=lambda item: item[1].total())
    return [Hypothesis(prefix, score.total()) for prefix, score in prefixes]


def _extend_by_frame(prefixes: _Prefixes, scores: list[float], tokens: list[int]) -> dict[Tokens, _PrefixScore]:
    """Returns every prefix that one more frame can lead to, with its score.

    `tokens` are the best tokens of that frame, best first, and `scores` are their log-probabilities.
    """
    extended: dict[Tokens, _PrefixScore] = defaultdict(_PrefixScore)

    def add_token_ending(prefix: Tokens, log_prob_before: float, score: float) -> None:
        """Adds to `prefix` the alignments that had `log_prob_before`, and now emit a token with `score`."""
        if log_prob_before != _LOG_ZERO:
            after = extended[prefix]
            after.ends_in_token = _log_add(after.ends_in_token, log_prob_before + score)

    for score, token in zip(scores, tokens, strict=True):
        if score < scores[0] - _MAX_LOG_PROB_GAP:
            break
        for prefix, before in prefixes:
            if token == BLANK:
                total = before.total()
                if total != _LOG_ZERO:
                    # A prefix gains a blank ending in only this one way, so there is no earlier value to add to.
                    extended[prefix].ends_in_blank = total + score
            elif prefix and token == prefix[-1]:
                # A repeated token merges with the last one, unless a blank lies between them.
                add_token_ending(prefix, before.ends_in_token, score)
                add_token_ending((*prefix, token), before.ends_in_blank, score)
            else:
                add_token_ending((*prefix, token), before.total(), score)
    return extended
