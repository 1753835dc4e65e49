"""Gives a transducer's tokens their times: those that a search has found, and those of a given transcript."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_asr.models.components import timed_text
from accel_asr.models.transcript import Transcript
from accel_asr.models.transducer.lattice import BLANK, LABEL, TOKEN_SCORES, lattice_loss


class Token(NamedTuple):
    """A token that a transducer has written."""

    id: int
    frame: int  # the frame on which it was written
    duration: int  # in frames, as a TDT model predicts it. It is 0 for RNN-T.
    score: float  # the log-probability of the token, without that of the duration


def to_transcript(tokens: Sequence[Token], tokenizer: Any, frame_seconds: float, seconds: float) -> Transcript:
    """Returns the transcript of audio that lasts `seconds`. Special tokens are left out."""
    timed = []
    for token in tokens:
        end_frame = token.frame + max(token.duration, 1)
        timed.append(
            timed_text.TimedToken(token.id, token.frame * frame_seconds, end_frame * frame_seconds, token.score)
        )
    detokenize = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=True)
    return timed_text.to_transcript(timed, detokenize, seconds)


def align_labels(scores: Tensor, labels: Sequence[int], durations: Sequence[int]) -> list[Token]:
    """Returns where the model would write each label. `scores` is one utterance's lattice, without padding.

    Its shape is (frames, labels + 1, 2 + durations), as `lattice_loss` describes.
    """
    if not labels:
        return []
    scores = scores.detach().requires_grad_()
    frame_count, label_count = torch.tensor([[len(scores)], [len(labels)]], device=scores.device)
    with torch.enable_grad():
        log_likelihood = -lattice_loss(scores[None], frame_count, label_count, durations).sum()
        # The gradient of a score is the probability that a path uses it, given the labels.
        (usage,) = torch.autograd.grad(log_likelihood, scores)
    frames = usage[:, :-1, LABEL].argmax(0).cummax(0).values
    # A label's score includes the blanks before it, which are unlikely if speech lies there. The last one's also
    # includes the blanks after it.
    expected_scores = (usage * scores.detach())[..., [BLANK, LABEL]].sum((0, 2))
    expected_scores[-2] += expected_scores[-1]
    label_durations = [0] * len(labels)
    if durations:
        choices = scores[frames, torch.arange(len(labels), device=scores.device), TOKEN_SCORES:].argmax(1)
        label_durations = [durations[choice] for choice in choices.tolist()]
    return list(map(Token, labels, frames.tolist(), label_durations, expected_scores.tolist()))
