"""Copies scalars, such as a step's loss, from a GPU to the host without making the host wait for the GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor


class PendingScalars:
    """Scalars whose copy to the host is queued on the GPU, after the work that computes them.

    Floats and tensors that are not on a GPU may be mixed in, and are read at once.
    """

    def __init__(self, values: Sequence[Tensor | float]) -> None:
        # From here on, every value that is still a tensor is on the GPU.
        self._values = [value if _is_on_a_gpu(value) else float(value) for value in values]
        self._host_copy: Tensor | None = None  # one vector that receives those values, in their order
        self._copy_done: torch.cuda.Event | None = None
        on_gpu = [value.reshape(()) for value in self._values if isinstance(value, Tensor)]
        if on_gpu:
            # torch pins the target of a non-blocking copy by itself.
            self._host_copy = torch.stack(on_gpu).to("cpu", non_blocking=True)
            self._copy_done = torch.cuda.Event()
            self._copy_done.record()

    @property
    def have_arrived(self) -> bool:
        """Whether `read` would return without waiting."""
        return self._copy_done is None or self._copy_done.query()

    def read(self) -> list[float]:
        """Returns all the values as floats, in their order. It waits for the GPU only if they have not arrived."""
        if self._copy_done is not None and not self._copy_done.query():
            self._copy_done.synchronize()
        from_gpu = iter([] if self._host_copy is None else self._host_copy.tolist())
        return [float(next(from_gpu)) if isinstance(value, Tensor) else value for value in self._values]


def _is_on_a_gpu(value: Tensor | float) -> bool:
    return isinstance(value, Tensor) and value.is_cuda
