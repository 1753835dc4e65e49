"""Batch normalisation's running statistics, kept as one process would keep them.

Each rank sees only its own micro-batches, and some of those are fillers. So each pass only records how it
changes the statistics. After the step, all ranks apply the changes of the real micro-batches, in the order of the plan.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from accel_asr.models.weights.tensors import has_fixed_statistics

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    def __init__(self, model: nn.Module, gather: Callable[[Tensor], Tensor]) -> None:
        """`gather` joins all ranks' tensors along the first dimension."""
        norms = (module for module in model.modules() if isinstance(module, _BatchNorm))
        self._norms = [norm for norm in norms if norm.track_running_stats and not has_fixed_statistics(norm)]
        self._gather = gather
        self._before: list[Tensor] = []  # the buffers at the step's start
        self._changes: list[Tensor] = []  # for each pass, of all buffers in a row

    def _buffers(self) -> list[Tensor]:
        """Through `data`, since autograd would take a change for an error. A training pass never reads them."""
        return [norm.get_buffer(name).data for norm in self._norms for name in _NAMES]

    def _rewind(self) -> None:
        for buffer, value in zip(self._buffers(), self._before, strict=True):
            buffer.copy_(value)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._before, self._changes = [buffer.clone() for buffer in self._buffers()], []
        yield
        if self._norms:
            self._rewind()
            # (ranks, passes, values) becomes the plan's order, in which the ranks take turns.
            for change in self._gather(torch.stack(self._changes)[None]).transpose(0, 1).flatten(0, 1):
                self._apply(change.split([buffer.numel() for buffer in self._before]))

    @contextmanager
    def forward_pass(self, is_real: bool) -> Iterator[None]:
        self._rewind()
        yield
        if self._norms:
            pairs = zip(self._buffers(), self._before, strict=True)
            change = torch.cat([(after - before).float().reshape(-1) for after, before in pairs])
            self._changes.append(change if is_real else torch.zeros_like(change))

    def _apply(self, change: tuple[Tensor, ...]) -> None:
        """Moves the buffers towards the pass's own statistics, as that pass would have from where they are now."""
        buffers = self._buffers()
        for number, norm in enumerate(self._norms):
            mean, variance, count = range(3 * number, 3 * number + 3)
            calls = change[count][0]
            buffers[count] += calls.long()
            if norm.momentum is None:  # a plain mean of all micro-batches
                rate_then = calls / (self._before[count] + calls).clamp_min(1)
                rate_now = calls / buffers[count].clamp_min(1)
            else:
                rate_then = rate_now = 1 - (1 - norm.momentum) ** calls
            for place in (mean, variance):
                own = self._before[place] + change[place] / rate_then.clamp_min(1e-12)
                buffers[place] += rate_now * (own - buffers[place])
