"""The searches that use the Conformer's attention decoder: rescoring of CTC's hypotheses, and beam search.

Both take the encoder's output `encoded`, (batch, frames, width), and a (batch, frames) `frame_mask` that is true for
its real frames. The searches that need only CTC are in `components/ctc_search.py`.
"""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel_asr.models.components.ctc_search import Hypothesis, Tokens
from accel_asr.models.components.vocabulary import BLANK, BOUNDARY
from accel_asr.models.conformer.decoder import Decoder
from accel_asr.models.conformer.network import PADDING, make_decoder_inputs_and_targets

# A decoder may never write its end token. So beam search ends a hypothesis that has this many more tokens than its
# utterance has frames. The margin is a rule of thumb, which leaves a very short clip room for its text.
_MAX_EXTRA_TOKENS = 10


def rescore(
    decoder: Decoder, encoded: Tensor, frame_mask: Tensor, candidates: list[list[Hypothesis]], ctc_weight: float
) -> list[Tokens]:
    """Returns the best of each utterance's `candidates`, by a weighted sum of the CTC and decoder log-probabilities."""
    best_indexes = []
    for row, hypotheses in enumerate(candidates):  # one utterance at a time, to limit the memory for the logits
        decoder_scores = _score_hypotheses(decoder, encoded[row : row + 1], frame_mask[row : row + 1], hypotheses)
        ctc_scores = torch.tensor([hypothesis.log_prob for hypothesis in hypotheses], device=encoded.device)
        biases = torch.tensor([hypothesis.bias for hypothesis in hypotheses], device=encoded.device)
        best_indexes.append((ctc_weight * ctc_scores + (1 - ctc_weight) * decoder_scores + biases).argmax())
    indexes = torch.stack(best_indexes).tolist()  # one copy from the GPU for the whole batch
    return [hypotheses[index].tokens for hypotheses, index in zip(candidates, indexes, strict=True)]


def _score_hypotheses(decoder: Decoder, encoded: Tensor, frame_mask: Tensor, hypotheses: list[Hypothesis]) -> Tensor:
    """Returns the decoder's log-probability of each hypothesis of one utterance, including its end token."""
    rows = [torch.tensor(hypothesis.tokens, dtype=torch.long) for hypothesis in hypotheses]
    labels = pad_sequence(rows, batch_first=True, padding_value=PADDING)
    inputs, targets = make_decoder_inputs_and_targets(labels.to(encoded.device))
    log_probs = decoder(inputs, encoded, frame_mask).float().log_softmax(-1)
    target_log_probs = log_probs.gather(-1, targets[..., None])[..., 0]
    return target_log_probs.masked_fill(targets == PADDING, 0).sum(1)


def attention_beam(decoder: Decoder, encoded: Tensor, frame_mask: Tensor, beam: int) -> list[Tokens]:
    """Returns each utterance's best hypothesis by the decoder alone, for a model with no CTC head.

    The whole batch is searched at once. Each utterance has `beam` consecutive rows of hypotheses, best first.
    A beam of 1 is greedy search.
    """
    batch = len(encoded)
    device = encoded.device
    max_lengths = (frame_mask.sum(1) + _MAX_EXTRA_TOKENS).repeat_interleave(beam)  # (batch * beam,)
    first_rows = beam * torch.arange(batch, device=device)[:, None]  # (batch, 1): where each utterance's rows start
    # The BOUNDARY token both starts and ends a hypothesis.
    tokens = torch.full((batch * beam, 1), BOUNDARY, device=device)
    has_ended = torch.zeros(batch * beam, dtype=torch.bool, device=device)
    scores = torch.full((batch, beam), -math.inf, device=device)
    scores[:, 0] = 0  # an utterance's rows all start equal, so only one of them may be extended

    max_steps = encoded.shape[1] + _MAX_EXTRA_TOKENS + 1  # the last step is for the end token
    for length in range(1, max_steps + 1):
        log_probs = decoder(tokens, encoded, frame_mask, last_only=True).float().log_softmax(-1)
        vocabulary_size = log_probs.shape[1]

        # A hypothesis that is too long can only end. One that has ended repeats its end token, at no cost.
        end_log_probs = log_probs[:, BOUNDARY].masked_fill(has_ended, 0)
        must_end = has_ended | (length > max_lengths)
        log_probs = log_probs.masked_fill(must_end[:, None], -math.inf)
        log_probs[:, BOUNDARY] = end_log_probs
        log_probs[:, BLANK] = -math.inf  # the decoder shares CTC's vocabulary, but no transcript holds a blank

        # An extension is a hypothesis and a next token. Its index is hypothesis * vocabulary_size + token.
        extension_scores = (scores.view(-1, 1) + log_probs).view(batch, beam * vocabulary_size)
        scores, best_extensions = extension_scores.topk(beam)
        parent_rows = (best_extensions // vocabulary_size + first_rows).flatten()
        next_tokens = best_extensions.view(-1, 1) % vocabulary_size
        tokens = torch.cat([tokens[parent_rows], next_tokens], 1)
        has_ended = tokens[:, -1] == BOUNDARY
        # Scores can only fall, so an utterance is decided once its best hypothesis has ended.
        if has_ended[::beam].all():
            break

    best_rows = tokens[::beam].tolist()
    return [tuple(token for token in row if token != BOUNDARY) for row in best_rows]
