"""Batch normalisation's running statistics, kept as one process would keep them.

Each rank sees only its own micro-batches, and some of those are fillers. So each pass only records its share of the
update. After the step, all ranks apply the shares of the real micro-batches, in the order of the plan.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from accel_asr.models.tensors import has_fixed_statistics

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    def __init__(self, model: nn.Module, gather: Callable[[Tensor], Tensor]) -> None:
        """`gather` joins all ranks' tensors along the first dimension."""
        norms = (module for module in model.modules() if isinstance(module, _BatchNorm))
        self._norms = [norm for norm in norms if norm.track_running_stats and not has_fixed_statistics(norm)]
        self._gather = gather
        self._shares: list[Tensor] = []

    def _buffers(self) -> list[Tensor]:
        """Through `data`, since autograd would take a change for an error. Training never reads them."""
        return [norm.get_buffer(name).data for norm in self._norms for name in _NAMES]

    @contextmanager
    def step(self) -> Iterator[None]:
        if not self._norms:
            yield
            return
        before, self._shares = [buffer.clone() for buffer in self._buffers()], []
        try:
            yield
        finally:
            for buffer, value in zip(self._buffers(), before, strict=True):
                buffer.copy_(value)
        # (ranks, passes, values) becomes the plan's order, in which the ranks take turns.
        shares = self._gather(torch.stack(self._shares)[None]).transpose(0, 1).flatten(0, 1)
        for share in shares:
            self._apply(share.split([buffer.numel() for buffer in before]))

    @contextmanager
    def forward_pass(self, is_real: bool) -> Iterator[None]:
        """An update is linear, so what it leaves in zeroed buffers is its share."""
        for buffer in self._buffers():
            buffer.zero_()
        yield
        if self._norms:
            share = torch.cat([buffer.float().reshape(-1) for buffer in self._buffers()])
            self._shares.append(share if is_real else torch.zeros_like(share))

    def _apply(self, share: tuple[Tensor, ...]) -> None:
        buffers = self._buffers()
        for number, norm in enumerate(self._norms):
            mean, variance, count = buffers[3 * number : 3 * number + 3]
            new_mean, new_variance, calls = share[3 * number : 3 * number + 3]
            count += calls[0].long()
            for running, new in ((mean, new_mean), (variance, new_variance)):
                if norm.momentum is None:  # a plain mean of all micro-batches
                    running.lerp_(new.to(running.dtype), (calls / count.clamp_min(1)).to(running.dtype))
                else:
                    running.mul_((1 - norm.momentum) ** calls).add_(new)
