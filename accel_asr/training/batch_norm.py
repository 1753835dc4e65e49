"""Keeps batch normalisation's running statistics the same on any number of ranks.

A single process updates the statistics once for each micro-batch, in order. With several ranks, each rank sees
only its own micro-batches. Some of those are fillers, which a rank runs only to stay in step with the others.

So every forward pass starts from the statistics as they were before the step, and only records how it changed them.
After the step, all ranks replay the changes of the real micro-batches, in the order that one process would take.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from accel_asr.models.weights.tensors import has_fixed_statistics
from accel_asr.utils import torch_private

_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    """Wrap each step in `step`, and each of its forward passes in `forward_pass`."""

    def __init__(self, model: nn.Module, gather: Callable[[Tensor], Tensor]) -> None:
        """`gather` concatenates the tensors of all ranks along the first dimension."""
        norms = (module for module in model.modules() if torch_private.is_batch_norm(module))
        self._norms = [norm for norm in norms if norm.track_running_stats and not has_fixed_statistics(norm)]
        self._gather = gather
        self._before_step: list[Tensor] = []  # copies of all buffers
        self._changes: list[Tensor] = []  # for each forward pass, the changes of all buffers as one flat tensor

    def _buffers(self) -> list[Tensor]:
        """Returns the three buffers of each layer.

        They are reached through `data`, because autograd would otherwise reject a change before the backward pass.
        That is safe, since in training mode neither a layer's output nor its gradient depends on them.
        """
        return [norm.get_buffer(name).data for norm in self._norms for name in _BUFFER_NAMES]

    def _restore_buffers(self) -> None:
        for buffer, value in zip(self._buffers(), self._before_step, strict=True):
            buffer.copy_(value)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Encloses all passes of a step, and updates the statistics at its end. All ranks enter this together."""
        self._before_step = [buffer.clone() for buffer in self._buffers()]
        self._changes = []
        yield
        if not self._norms:
            return
        self._restore_buffers()
        changes = self._gather(torch.stack(self._changes)[None])  # (ranks, passes, values)
        # Micro-batches are dealt out in turn: of two ranks, rank 0 gets 0 and 2, and rank 1 gets 1 and 3. Ordering by
        # pass and then by rank gives 0, 1, 2, 3, as one process would run them.
        changes = changes.transpose(0, 1).flatten(0, 1)
        sizes = [buffer.numel() for buffer in self._before_step]
        for change in changes:
            self._replay(change.split(sizes))

    @contextmanager
    def forward_pass(self, is_real: bool) -> Iterator[None]:
        """Encloses one forward pass, and records its change. `is_real` is False for a filler, whose change is zero."""
        self._restore_buffers()
        yield
        if self._norms:
            pairs = zip(self._buffers(), self._before_step, strict=True)
            change = torch.cat([(after - before).float().reshape(-1) for after, before in pairs])
            self._changes.append(change if is_real else torch.zeros_like(change))

    def _replay(self, change: Sequence[Tensor]) -> None:
        """Updates the buffers as one recorded pass would have, had it started from their present values.

        A pass computes `running += rate * (batch_statistic - running)`. Its recorded change therefore gives the
        batch's statistic, which is then applied in the same way. For example, at a rate of 0.1, a mean that went from 2
        to 2.3 shows a batch mean of 5. If earlier replays have moved the mean to 3, it now becomes 3.2.

        `change` has a tensor for each buffer, in the order of `_buffers`.
        """
        buffers = self._buffers()
        for layer, norm in enumerate(self._norms):
            first = layer * len(_BUFFER_NAMES)
            mean_index, variance_index, count_index = range(first, first + len(_BUFFER_NAMES))
            calls = change[count_index][0]  # (1,) to a scalar: how often the pass ran this layer; 0 for a filler
            buffers[count_index] += calls.long()
            if norm.momentum is None:  # the layer keeps a plain mean of all batches, so its rate falls over time
                recorded_rate = calls / (self._before_step[count_index] + calls).clamp_min(1)
                current_rate = calls / buffers[count_index].clamp_min(1)
            else:  # the combined rate of `calls` updates, which is the momentum itself for a single call
                recorded_rate = current_rate = 1 - (1 - norm.momentum) ** calls
            # With no calls, both rates are 0. The clamps then avoid 0 / 0, and the buffers stay as they are.
            for index in (mean_index, variance_index):
                batch_statistic = self._before_step[index] + change[index] / recorded_rate.clamp_min(1e-12)
                buffers[index] += current_rate * (batch_statistic - buffers[index])
