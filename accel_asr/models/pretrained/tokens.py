"""The loss, the length limit and the cutting of repetition loops, for models that write text token by token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.family import Output
from accel_asr.models.transcript import Transcript

# The target of a position that has no loss, such as one in the prompt.
UNSCORED = -1

# This is twice the token rate of fast speech in a writing system that is tokenized byte by byte.
_MAX_TOKENS_PER_SECOND = 50
_SPARE_TOKENS = 16  # allowed on top of that rate, so that very short audio has room too
_TEXT_TOKENS_PER_SECOND = 10  # a generous estimate of a transcript's tokens, to work out how much audio fits
# A repetition counts as a loop only if it reaches both of these. They are rules of thumb, which spare "no, no, no".
_MIN_LOOP_REPEATS = 3
_MIN_LOOP_TOKENS = 12


def token_limit(seconds: float) -> int:
    """Returns how many tokens a decoder may write for audio of this length. The limit ends a model that loops."""
    return _SPARE_TOKENS + round(_MAX_TOKENS_PER_SECOND * seconds)


def count_seconds_that_fit(free_positions: float, speech_tokens_per_second: int) -> float:
    """Returns how much audio a language model takes, since the speech and its transcript must both fit in it."""
    return free_positions / (speech_tokens_per_second + _TEXT_TOKENS_PER_SECOND)


def pad_rows(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    """Returns the rows as a tensor of shape (rows, longest row), padded at the end with `value`."""
    width = max(map(len, rows))
    return torch.tensor([list(row) + [value] * (width - len(row)) for row in rows])


def join_answer(
    prompt: list[int], answer: list[int], end: int, max_length: float = math.inf
) -> tuple[list[int], list[int]]:
    """Returns the tokens that a model reads for one row, and the target of each. Only the answer and `end` are targets.

    `Family.problem` keeps a row that is too long out of training and out of the validation loss. The row is still
    decoded, which needs no answer, so its answer is cut to fit `max_length`.
    """
    if len(prompt) + len(answer) > max_length:
        answer = answer[: max(0, int(max_length) - len(prompt))]
    # Each position predicts the next token, so the prompt's last position has the answer's first token as its target.
    return prompt + answer, [UNSCORED] * (len(prompt) - 1) + answer + [end]


def select_targets(targets: Sequence[Sequence[int]]) -> Inputs:
    """Returns the two inputs that the loss needs, given one target for each position of each row.

    "targets" holds the targets that are not `UNSCORED`. "places" holds their indices in the padded and flattened
    batch. A model computes logits only at those places, which saves much memory with a large vocabulary.

    For example, [[UNSCORED, 7, 8], [UNSCORED, 9]] gives the places [1, 2, 4] and the targets [7, 8, 9].
    """
    flat_targets = pad_rows(targets, UNSCORED).flatten()
    places = (flat_targets != UNSCORED).nonzero()[:, 0]
    return {"places": places, "targets": flat_targets[places]}


def token_loss(logits: Tensor, targets: Tensor) -> Output:
    """Returns the summed cross-entropy and the token accuracy. `logits` is (targets, vocabulary)."""
    loss = F.cross_entropy(logits.float(), targets, reduction="sum")
    correct = (logits.argmax(-1) == targets).sum()
    return Output(loss, {"acc": (correct, len(targets))})


def trim_hypothesis(tokens: Sequence[int], end: int, limit: int, first_timestamp: int | None = None) -> list[int]:
    """Returns the part of a decoder's output that is the hypothesis.

    That is the output up to the token `end`. An output that does not end within `limit` tokens is cut there. If it was
    repeating a phrase at the cut, the decoder was stuck in a loop, and the phrase is kept only once. An output that
    ends by itself keeps its repetitions, since people repeat themselves too.

    Tokens from `first_timestamp` up are timestamps. They rise even in a loop, so they all count as the same token.
    """
    tokens = list(tokens[:limit])
    if end in tokens:
        return tokens[: tokens.index(end)]
    comparable = tokens if first_timestamp is None else [min(token, first_timestamp) for token in tokens]
    return tokens[: _find_loop_start(comparable)]


def mark_if_cut_off(text: str, tokens: Sequence[int], end: int, limit: int) -> str | Transcript:
    """Returns the text of a decoder's output, marked if the output did not end within `limit` tokens."""
    return text if end in tokens[:limit] else Transcript(text, is_cut_off=True)


def _find_loop_start(tokens: Sequence[int]) -> int:
    """Returns the index at which a loop at the end of the tokens starts to repeat, or `len(tokens)` without a loop.

    For [9, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3] that is 4, so cutting there keeps the phrase 1, 2, 3 once. Every period
    (length of the phrase) is tried, and the loop that covers the most tokens wins.
    """
    length = len(tokens)
    cut_at = length
    longest_loop = _MIN_LOOP_TOKENS - 1  # a loop must be longer than this to count
    for period in range(1, length // _MIN_LOOP_REPEATS + 1):
        # Walk back from the end for as long as each token equals the one a period earlier.
        repeat_start = length
        while repeat_start > period and tokens[repeat_start - 1] == tokens[repeat_start - 1 - period]:
            repeat_start -= 1
        loop_length = length - repeat_start + period  # with the phrase's first occurrence
        if loop_length > longest_loop and loop_length >= _MIN_LOOP_REPEATS * period:
            cut_at = repeat_start
            longest_loop = loop_length
    return cut_at
