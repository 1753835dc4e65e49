"""Greedy search and prefix beam search over the output of any CTC model.

Both take `log_probs` of shape (batch, frames, vocabulary size), and each row's number of frames in `lengths`.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from accel_asr.models.biasing.bias import Bias, BiasState

Tokens = tuple[int, ...]

_LOG_ZERO = -math.inf
_MIN_LOG_PROB = -1e4  # replaces minus infinity and NaN, so that some hypothesis is always the best
_NO_TOKEN = -1


class Hypothesis(NamedTuple):
    """A candidate transcript."""

    tokens: Tokens  # without blanks and special tokens
    log_prob: float  # the log of the summed probability of all the paths that write its text
    bias: float  # what the hotwords and the language model add to that

    @property
    def score(self) -> float:
        return self.log_prob + self.bias


def ctc_greedy(log_probs: Tensor, lengths: Sequence[int], blank: int) -> list[Tokens]:
    """Returns each row's best path, with repeated tokens merged and blanks removed."""
    hypotheses = []
    for path, length in zip(log_probs.argmax(-1).cpu(), lengths, strict=True):
        merged = path[:length].unique_consecutive()
        hypotheses.append(tuple(merged[merged != blank].tolist()))
    return hypotheses


def ctc_beam(log_probs: Tensor, lengths: Sequence[int], beam: int, bias: Bias) -> list[Tokens]:
    """Returns the tokens of each row's best hypothesis."""
    return [hypotheses[0].tokens for hypotheses in ctc_prefix_beam(log_probs, lengths, beam, bias)]


def ctc_prefix_beam(log_probs: Tensor, lengths: Sequence[int], beam: int, bias: Bias) -> list[list[Hypothesis]]:
    """Returns up to `beam` hypotheses for each row, best first.

    Each token without text in `bias.token_texts` counts as a blank. Only the size of the beam limits the search, so a
    wide one is exact.
    """
    textless = [token for token, text in enumerate(bias.token_texts) if not text]
    with_spaces = [token for token, text in enumerate(bias.token_texts) if " " in text]
    is_alphabet = len(with_spaces) == 1 and bias.token_texts[with_spaces[0]] == " "
    space = with_spaces[0] if is_alphabet else _NO_TOKEN
    token_count = min(bias.count_tokens_to_try(beam), log_probs.shape[-1] - len(textless))

    results = []
    for padded, length in zip(log_probs, lengths, strict=True):
        scores = padded[:length].float().nan_to_num(_MIN_LOG_PROB, neginf=_MIN_LOG_PROB).cpu()
        blank_scores = scores[:, textless].logsumexp(1)
        scores[:, textless] = _LOG_ZERO
        best_tokens = scores.topk(token_count).indices
        search = _Search(beam, bias, space)
        for frame in zip(scores.numpy(), blank_scores.tolist(), best_tokens.tolist(), strict=True):
            search.read_frame(*frame)
        results.append(search.finish())
    return results


def _log_add(a: float, b: float) -> float:
    """Returns log(exp(a) + exp(b))."""
    if a < b:
        a, b = b, a
    return a if b == _LOG_ZERO else a + math.log1p(math.exp(b - a))


@dataclass(slots=True, eq=False)
class _Prefix:
    """The start of a transcript, as a node in the tree of all those that the search has tried."""

    parent: "_Prefix | None"
    token: int  # the last one
    bias_state: BiasState
    bias: float
    lead: float = 0.0  # the part of `bias` that is for a hotword which has only begun

    def tokens(self) -> Tokens:
        tokens = []
        prefix = self
        while prefix.parent is not None:
            tokens.append(prefix.token)
            prefix = prefix.parent
        return tuple(reversed(tokens))


# The paths that spell a prefix: their score with the bias, their log-probability, and the log-probabilities of those
# among them that end in a blank and in a token. It is a plain tuple, since the search makes millions.
_Paths = tuple[float, float, float, float]
_NO_PATHS = (_LOG_ZERO,) * 4


class _Search:
    """The search through one utterance."""

    def __init__(self, beam: int, bias: Bias, space: int) -> None:
        """`space` is the token between words, if the tokens are letters. After a space, another changes nothing."""
        self._size = beam
        self._bias = bias
        self._space = space
        empty = _Prefix(None, space, bias.start, 0.0)
        self._beam: dict[_Prefix, _Paths] = {empty: (0.0, 0.0, 0.0, _LOG_ZERO)}  # best first
        self._anchor = empty  # the best prefix without its lead, which the beam keeps even beyond its size
        # Each prefix that has been in the beam, by its parent and its last token. One may return while its child is
        # still there, and must then be the same node.
        self._known: dict[tuple[_Prefix | None, int], _Prefix] = {}

    def read_frame(self, scores: NDArray[np.float32], blank_score: float, best_tokens: list[int]) -> None:
        """Takes one frame's log-probabilities, and its likeliest tokens in order."""
        candidates = self._continue_prefixes(scores, blank_score)
        self._add_longer_prefixes(candidates, scores, best_tokens)
        best = sorted(candidates.items(), key=lambda item: -item[1][0])[: self._size]
        self._beam = dict(best)
        self._anchor = max(candidates, key=lambda prefix: candidates[prefix][0] - prefix.lead)
        self._beam[self._anchor] = candidates[self._anchor]
        for prefix in self._beam:
            self._known[prefix.parent, prefix.token] = prefix

    def _continue_prefixes(self, scores: NDArray[np.float32], blank_score: float) -> dict[_Prefix, _Paths]:
        """Returns the paths of the beam's own prefixes after the frame."""
        beam = self._beam
        space = self._space
        pause_score = blank_score if space == _NO_TOKEN else _log_add(blank_score, scores.item(space))
        continued = {}
        for prefix, (_, total, _, in_token) in beam.items():
            token_score = scores.item(prefix.token)
            if prefix.token == space:
                in_blank = total + pause_score
                in_token = _LOG_ZERO
            else:
                in_blank = total + blank_score
                in_token += token_score  # a repeated token merges with the last one
            parent = prefix.parent
            if parent is not None and parent in beam:
                _, parent_total, parent_in_blank, _ = beam[parent]
                before = parent_in_blank if parent.token == prefix.token else parent_total
                in_token = _log_add(in_token, before + token_score)
            total = _log_add(in_blank, in_token)
            continued[prefix] = (total + prefix.bias, total, in_blank, in_token)
        return continued

    def _add_longer_prefixes(
        self, candidates: dict[_Prefix, _Paths], scores: NDArray[np.float32], best_tokens: list[int]
    ) -> None:
        """Adds the prefixes that are one token longer than one in the beam, if they can enter it."""
        # The best scores so far, as a heap. Its first is the one to beat.
        best_scores = [paths[0] for paths in candidates.values()] + [_LOG_ZERO] * (self._size - len(candidates))
        best_scores = heapq.nlargest(self._size, best_scores)[::-1]
        for token in best_tokens:
            token_score = scores.item(token)
            max_gain = token_score + self._bias.max_gains[token]
            for prefix, paths in self._beam.items():
                if paths[0] + max_gain <= best_scores[0]:
                    break
                longer, longer_paths = self._extend(prefix, token, token_score)
                if longer_paths[0] > best_scores[0]:
                    heapq.heapreplace(best_scores, longer_paths[0])
                    candidates[longer] = longer_paths
        # The anchor's next token must have its chance to become the anchor, however low its score is.
        token = best_tokens[0]
        if not any(prefix.parent is self._anchor and prefix.token == token for prefix in candidates):
            longer, longer_paths = self._extend(self._anchor, token, scores.item(token))
            if longer_paths[0] > _LOG_ZERO:
                candidates[longer] = longer_paths

    def _extend(self, prefix: _Prefix, token: int, token_score: float) -> tuple[_Prefix, _Paths]:
        """Returns the prefix with one more token, and those of its paths that `_continue_prefixes` has not counted."""
        longer = self._known.get((prefix, token))
        if longer in self._beam or prefix.token == token == self._space:
            return prefix, _NO_PATHS
        if longer is None:
            bias_state, gain = self._bias.advance(prefix.bias_state, token)
            longer = _Prefix(prefix, token, bias_state, prefix.bias + gain, self._bias.lead(bias_state))
        _, total, in_blank, _ = self._beam[prefix]
        log_prob = (in_blank if token == prefix.token else total) + token_score
        return longer, (log_prob + longer.bias, log_prob, _LOG_ZERO, log_prob)

    def finish(self) -> list[Hypothesis]:
        """Returns the hypotheses, best first. Token sequences with the same text become one."""
        by_text = defaultdict(list)
        for prefix, (_, total, _, _) in self._beam.items():
            tokens = prefix.tokens()
            words = tuple("".join(self._bias.token_texts[token] for token in tokens).split())
            by_text[words].append(Hypothesis(tokens, total, prefix.bias + self._bias.finish(prefix.bias_state)))
        hypotheses = []
        for spellings in by_text.values():
            log_prob = float(np.logaddexp.reduce([spelling.log_prob for spelling in spellings]))
            hypotheses.append(max(spellings, key=lambda spelling: spelling.log_prob)._replace(log_prob=log_prob))
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[: self._size]
