"""Runs the costliest layers on a batch's real frames only, so that a CPU spends no time on their padding."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

# oneDNN generates code for each new number of frames, which can take longer than a small layer. So few numbers occur.
_FRAME_MULTIPLE = 16


def apply_to_real_frames(layer: Callable[[Tensor], Tensor], x: Tensor, frame_mask: Tensor) -> Tensor:
    """Returns `layer(x)` for a layer that treats each frame on its own. The padding's values are undefined.

    `x` is (batch, frames, ...), and `frame_mask` is true for its real frames. The result is (batch, frames, width).
    """
    # A GPU would have to wait for the number of frames, and compiled code cannot depend on it.
    if x.device.type != "cpu" or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return layer(x)
    places = frame_mask.flatten().nonzero()[:, 0]
    rounded_places = F.pad(places, (0, -len(places) % _FRAME_MULTIPLE))  # the first frame fills them up
    packed = layer(x.flatten(0, 1).index_select(0, rounded_places))[: len(places)]
    padded = packed.new_zeros(frame_mask.numel(), packed.shape[-1]).index_add_(0, places, packed)
    return padded.unflatten(0, frame_mask.shape)
