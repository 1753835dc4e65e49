"""Reading numbers from a GPU without making the host wait for it."""

from collections.abc import Sequence

import torch
from torch import Tensor


class PendingScalars:
    """Scalars whose copy to the host is queued behind the work that computes them."""

    def __init__(self, values: Sequence[Tensor | float]) -> None:
        self._values = [value if _is_on_a_gpu(value) else float(value) for value in values]
        self._copy: Tensor | None = None
        self._copied: torch.cuda.Event | None = None
        if on_gpu := [value.reshape(()) for value in self._values if isinstance(value, Tensor)]:
            self._copy = torch.stack(on_gpu).to("cpu", non_blocking=True)  # torch pins the target of such a copy
            self._copied = torch.cuda.Event()
            self._copied.record()

    @property
    def have_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def read(self) -> list[float]:
        """Waits for the GPU only if they have not arrived yet."""
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        copied = iter([] if self._copy is None else self._copy.tolist())
        return [float(next(copied)) if isinstance(value, Tensor) else value for value in self._values]


def _is_on_a_gpu(value: Tensor | float) -> bool:
    return isinstance(value, Tensor) and value.is_cuda
