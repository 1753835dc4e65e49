"""Beam search for a transducer, with or without durations.

A hypothesis waits on the frame that it reads next. The search takes each utterance's frames in order, so it compares
only hypotheses that have read the same audio. Those with the same text on the same frame are merged, and their
probabilities are added. The utterances of a micro-batch share each call of the network.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_asr.models.biasing.bias import Bias, BiasState
from accel_asr.models.transducer.network import DecoderState, Network
from accel_asr.models.transducer.word_times import Token

# A hypothesis is dropped if its log-probability is this far below that of one that has read at least as much audio.
_MARGIN = 10.0


@dataclass(eq=False)
class _Text:
    """A sequence of tokens, which all hypotheses that have written it share."""

    tokens: tuple[int, ...]  # they start with the blank
    bias_state: BiasState
    previous_state: DecoderState | None  # the decoder's state before the last token
    state: DecoderState | None = None  # it is computed only if a hypothesis with this text stays in the beam


@dataclass(frozen=True)
class _Hypothesis:
    text: _Text
    score: float  # the log-probability of all the paths that were merged into it, plus the text's bias
    path: tuple[Token, ...]  # the times and scores of the likeliest of those paths


class _Choices(NamedTuple):
    """What the joint predicts for one hypothesis. All scores are log-probabilities."""

    blank_score: float
    tokens: list[int]  # the likeliest, other than the blank
    token_scores: list[float]
    duration_scores: list[float]


class _Search:
    """The search through one utterance. A round extends the hypotheses of one frame by one blank or token each."""

    def __init__(self, network: Network, frames: int, beam: int, bias: Bias) -> None:
        self._bias = bias
        self._network = network
        self._frames = frames
        self._beam = beam
        self.frame = 0
        self._rounds_on_frame = 0
        # The hypotheses by their frame and their tokens. Those that have read all the audio are on the frame `frames`.
        self._waiting: dict[int, dict[tuple[int, ...], _Hypothesis]] = defaultdict(dict)
        self._add(0, _Hypothesis(_Text((network.blank,), bias.start, None), 0.0, ()))

    def start_round(self) -> list[_Hypothesis]:
        """Returns the hypotheses to extend, which are on `self.frame`. There are none once the search has ended."""
        while (frame := min(self._waiting)) < self._frames:
            self._rounds_on_frame = self._rounds_on_frame + 1 if frame == self.frame else 1
            self.frame = frame
            best_score = max(_score(other) for others in self._waiting.values() for other in others.values())
            on_frame = self._waiting.pop(frame).values()
            best = heapq.nlargest(self._beam, on_frame, key=_score)
            best_without_lead = max(on_frame, key=lambda other: other.score - self._bias.lead(other.text.bias_state))
            if not any(hypothesis is best_without_lead for hypothesis in best):
                best.append(best_without_lead)
            lowest_score = best_score - _MARGIN - self._bias.max_lead
            if hypotheses := [hypothesis for hypothesis in best if not hypothesis.score < lowest_score]:
                return hypotheses
        return []

    def extend(self, hypothesis: _Hypothesis, choices: _Choices) -> None:
        """Adds the hypothesis after a blank, and after each of its likeliest tokens."""
        durations = list(zip(self._network.joint.durations, choices.duration_scores, strict=True)) or [(0, 0.0)]
        for duration, duration_score in durations:
            score = hypothesis.score + choices.blank_score + duration_score
            self._add(self.frame + max(duration, 1), replace(hypothesis, score=score))

        min_duration = 1 if self._rounds_on_frame >= self._network.max_symbols else 0
        lowest_score = max(choices.blank_score, *choices.token_scores) + max(score for _, score in durations) - _MARGIN
        for token, token_score in zip(choices.tokens, choices.token_scores, strict=True):
            if token_score + self._bias.max_gains[token] < lowest_score:
                continue
            bias_state, gain = self._bias.advance(hypothesis.text.bias_state, token)
            text = _Text((*hypothesis.text.tokens, token), bias_state, hypothesis.text.state)
            for duration, duration_score in durations:
                if token_score + duration_score + max(gain, 0.0) >= lowest_score:
                    path = (*hypothesis.path, Token(token, self.frame, duration, token_score))
                    score = hypothesis.score + token_score + duration_score + gain
                    self._add(self.frame + max(duration, min_duration), _Hypothesis(text, score, path))

    def _add(self, frame: int, hypothesis: _Hypothesis) -> None:
        on_frame = self._waiting[min(frame, self._frames)]
        if other := on_frame.get(hypothesis.text.tokens):
            total = float(np.logaddexp(hypothesis.score, other.score))
            hypothesis = replace(max(other, hypothesis, key=_score), score=total)
        on_frame[hypothesis.text.tokens] = hypothesis

    def result(self) -> list[Token]:
        finished = self._waiting[self._frames].values()
        best = max(finished, key=lambda hypothesis: hypothesis.score + self._bias.finish(hypothesis.text.bias_state))
        return list(best.path)


def _score(hypothesis: _Hypothesis) -> float:
    return hypothesis.score


def beam_search(network: Network, encoded: Tensor, frames: Sequence[int], beam: int, bias: Bias) -> list[list[Token]]:
    """Returns the tokens of each row's best text. The first arguments are those of `greedy_search`."""
    searches = [_Search(network, length, beam, bias) for length in frames]
    token_count = bias.count_tokens_to_try(beam)
    while pairs := [(row, hypothesis) for row, search in enumerate(searches) for hypothesis in search.start_round()]:
        rows = [row for row, _ in pairs]
        on_frame = encoded[rows, [searches[row].frame for row in rows]]
        decoded = _run_decoder(network, [hypothesis.text for _, hypothesis in pairs], encoded.device)
        for (row, hypothesis), choices in zip(pairs, _predict(network, on_frame, decoded, token_count), strict=True):
            searches[row].extend(hypothesis, choices)
    return [search.result() for search in searches]


def _run_decoder(network: Network, texts: Sequence[_Text], device: torch.device) -> Tensor:
    """Gives each text its state, if it has none yet. Returns the decoder's outputs, as (texts, width)."""
    if unread := [text for text in dict.fromkeys(texts) if text.state is None]:
        earlier = [text.previous_state for text in unread if text.previous_state is not None]  # none in the first round
        previous = DecoderState(*map(torch.stack, zip(*earlier, strict=True))) if earlier else None
        state = network.advance(torch.tensor([text.tokens[-1] for text in unread], device=device), previous)
        for text, *tensors in zip(unread, *state, strict=True):
            text.state = DecoderState(*tensors)
    return torch.stack([text.state.output for text in texts if text.state is not None])


def _predict(network: Network, encoded: Tensor, decoded: Tensor, token_count: int) -> list[_Choices]:
    token_scores, duration_scores = network.joint.log_probs(encoded, decoded)
    blank_scores = token_scores[:, network.blank].tolist()
    token_scores[:, network.blank] = -math.inf
    best = token_scores.topk(min(token_count, token_scores.shape[1] - 1))
    columns = (blank_scores, best.indices.tolist(), best.values.tolist(), duration_scores.tolist())
    return [_Choices(*values) for values in zip(*columns, strict=True)]
