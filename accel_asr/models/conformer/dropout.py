"""Dropout that is cheap on a CPU."""

import math

import torch
from torch import Tensor, nn

from accel_asr.models.conformer.options import ConformerOptions

_DRAW = torch.iinfo(torch.int64)
_NUMBER = torch.iinfo(torch.int16)
_NUMBERS_PER_DRAW = _DRAW.bits // _NUMBER.bits


class Dropout(nn.Dropout):
    """With `model.fast_dropout`, takes 16 random bits for each element on a CPU, where torch's dropout takes 64.

    torch's CPU generator runs on one thread, so drawing the bits is most of what dropout costs.
    """

    def __init__(self, options: ConformerOptions) -> None:
        super().__init__(options.dropout)
        self._is_fast = options.fast_dropout

    def forward(self, x: Tensor) -> Tensor:
        if not (self._is_fast and self.training and self.p > 0 and x.device.type == "cpu"):
            return super().forward(x)
        width = x.shape[-1]
        draws = torch.randint(_DRAW.min, _DRAW.max, (*x.shape[:-1], math.ceil(width / _NUMBERS_PER_DRAW)))
        numbers = draws.view(torch.int16)[..., :width]
        is_kept = numbers >= _NUMBER.min + int(self.p * 2**_NUMBER.bits)
        # torch converts bytes to floats much faster than it converts booleans.
        return x * is_kept.view(torch.uint8).to(x.dtype).div_(1 - self.p)
