"""What the families that write text token by token share: their loss, and how long they may go on."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.family import Output

UNSCORED = -1

# Twice what fast speech takes in a script that is spelled byte by byte. It ends the loops of an untrained model.
_TOKENS_PER_SECOND, _SPARE_TOKENS = 50, 16
_LEAST_REPEATS, _LEAST_LOOP_TOKENS = 3, 12


def most_tokens(seconds: float) -> int:
    return _SPARE_TOKENS + round(_TOKENS_PER_SECOND * seconds)


def padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows])


def scored(targets: Sequence[Sequence[int]]) -> Inputs:
    """The targets that count, and their places among the flattened positions. Only those get logits."""
    flat = padded(targets, UNSCORED).flatten()
    places = (flat != UNSCORED).nonzero()[:, 0]
    return {"places": places, "targets": flat[places]}


def token_loss(logits: Tensor, targets: Tensor) -> Output:
    loss = F.cross_entropy(logits.float(), targets, reduction="sum")
    return Output(loss, {"acc": ((logits.argmax(-1) == targets).sum(), len(targets))})


def written(tokens: Sequence[int], end: int, limit: int, first_time: int | None = None) -> list[int]:
    """A decoder's output up to its end token, or else up to the limit and without a repetition loop.

    People repeat themselves too, so only a repetition that the decoder never left counts as a loop.
    Tokens from `first_time` on are timestamps, which rise even in a loop.
    """
    tokens = list(tokens[:limit])
    if end in tokens:
        return tokens[: tokens.index(end)]
    untimed = tokens if first_time is None else [min(token, first_time) for token in tokens]
    return tokens[: _first_repeat(untimed)]


def _first_repeat(tokens: Sequence[int]) -> int:
    """Where the phrase that repeats up to the last token starts for the second time. Without one, the length."""
    length = len(tokens)
    found, longest = length, _LEAST_LOOP_TOKENS - 1
    for period in range(1, length // _LEAST_REPEATS + 1):
        repeat = length
        while repeat > period and tokens[repeat - 1] == tokens[repeat - 1 - period]:
            repeat -= 1
        loop = length - repeat + period
        if loop > longest and loop >= _LEAST_REPEATS * period:
            found, longest = repeat, loop
    return found
