"""Searches: greedy and prefix beam search over CTC, attention rescoring, and beam search by the decoder alone."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel_asr.models.components.vocabulary import BLANK, BOUNDARY
from accel_asr.models.conformer.decoder import Decoder
from accel_asr.models.conformer.network import PADDING, teacher_forcing

Tokens = tuple[int, ...]
Hypothesis = tuple[Tokens, float]

# A token this much less likely than its frame's best extends no prefix.
_PRUNE_LOG_RATIO = 12.0
# The decoder alone may emit more tokens than there are frames, but not many more.
_SPARE_TOKENS = 10


def ctc_greedy(log_probs: Tensor, lengths: Sequence[int]) -> list[Tokens]:
    paths = (
        path[:length].unique_consecutive() for path, length in zip(log_probs.argmax(-1).cpu(), lengths, strict=True)
    )
    return [tuple(path[path != BLANK].tolist()) for path in paths]


def _log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


def ctc_prefix_beam(log_probs: Tensor, lengths: Sequence[int], beam: int) -> list[list[Hypothesis]]:
    """For each utterance, the likeliest label sequences with their log-probabilities, best first."""
    scores, tokens = (part.tolist() for part in log_probs.topk(min(beam + 1, log_probs.shape[-1])))
    return [_prefix_beam(scores[row][:length], tokens[row][:length], beam) for row, length in enumerate(lengths)]


def _prefix_beam(frame_scores: list[list[float]], frame_tokens: list[list[int]], beam: int) -> list[Hypothesis]:
    # Each prefix has the log-probability of its paths that end in a blank, and of those that end in its last token.
    prefixes: list[tuple[Tokens, list[float]]] = [((), [0.0, -math.inf])]
    for scores, tokens in zip(frame_scores, frame_tokens, strict=True):
        grown: dict[Tokens, list[float]] = defaultdict(lambda: [-math.inf, -math.inf])
        for score, token in zip(scores, tokens, strict=True):
            if score < scores[0] - _PRUNE_LOG_RATIO:
                break
            for prefix, (blank, label) in prefixes:
                if token == BLANK:
                    moves = [(prefix, 0, _log_add(blank, label))]
                elif prefix and token == prefix[-1]:
                    moves = [(prefix, 1, label), ((*prefix, token), 1, blank)]
                else:
                    moves = [((*prefix, token), 1, _log_add(blank, label))]
                for target, ending, before in moves:
                    if before != -math.inf:
                        grown[target][ending] = _log_add(grown[target][ending], before + score)
        prefixes = heapq.nlargest(beam, grown.items(), key=lambda item: _log_add(*item[1])) or prefixes
    return [(prefix, _log_add(*endings)) for prefix, endings in prefixes]


def rescore(
    decoder: Decoder, memory: Tensor, inside: Tensor, candidates: list[list[Hypothesis]], ctc_weight: float
) -> list[Tokens]:
    """Each utterance's best candidate by CTC and the decoder together."""
    best = []
    for row, hypotheses in enumerate(candidates):  # one at a time, which bounds the logits' memory
        labels = pad_sequence([torch.tensor(tokens, dtype=torch.long) for tokens, _ in hypotheses], True, PADDING)
        tokens, targets = teacher_forcing(labels.to(memory.device))
        log_probs = decoder(tokens, memory[row : row + 1], inside[row : row + 1]).float().log_softmax(-1)
        attention = log_probs.gather(-1, targets[..., None])[..., 0].masked_fill(targets == PADDING, 0).sum(1)
        ctc = torch.tensor([score for _, score in hypotheses], device=memory.device)
        best.append((ctc_weight * ctc + (1 - ctc_weight) * attention).argmax())
    return [hypotheses[pick][0] for hypotheses, pick in zip(candidates, torch.stack(best).tolist(), strict=True)]


def attention_beam(decoder: Decoder, memory: Tensor, inside: Tensor, beam: int) -> list[Tokens]:
    """Beam search for a model with no CTC head. A beam of 1 is greedy."""
    batch, device = len(memory), memory.device
    limits = (inside.sum(1) + _SPARE_TOKENS).repeat_interleave(beam)
    tokens = torch.full((batch * beam, 1), BOUNDARY, device=device)
    scores = torch.full((batch, beam), -math.inf, device=device)
    scores[:, 0] = 0
    ended = torch.zeros(batch * beam, dtype=torch.bool, device=device)
    # Scores only fall, so an utterance is decided once its best hypothesis has ended.
    for length in range(1, memory.shape[1] + _SPARE_TOKENS + 2):
        log_probs = decoder(tokens, memory, inside, last_only=True).float().log_softmax(-1)
        closing = log_probs[:, BOUNDARY].masked_fill(ended, 0)
        log_probs = log_probs.masked_fill((ended | (length > limits))[:, None], -math.inf)
        log_probs[:, BOUNDARY], log_probs[:, BLANK] = closing, -math.inf
        scores, picks = (scores.view(-1, 1) + log_probs).view(batch, -1).topk(beam)
        parents = picks // log_probs.shape[1] + beam * torch.arange(batch, device=device)[:, None]
        tokens = torch.cat([tokens[parents.flatten()], picks.view(-1, 1) % log_probs.shape[1]], 1)
        ended = tokens[:, -1] == BOUNDARY
        if ended[::beam].all():
            break
    return [tuple(token for token in row if token != BOUNDARY) for row in tokens[::beam].tolist()]
