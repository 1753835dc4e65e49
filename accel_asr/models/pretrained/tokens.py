"""What the families that write text token by token share: their loss, and how long they may go on."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_asr.data.batches import Inputs
from accel_asr.models.family import Output

UNSCORED = -1

# Twice what fast speech takes in a script that is spelled byte by byte. It ends the loops of an untrained model.
_TOKENS_PER_SECOND, _SPARE_TOKENS = 50, 16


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


def until(tokens: Sequence[int], end: int) -> list[int]:
    return list(tokens[: tokens.index(end)] if end in tokens else tokens)
