"""Tensors that are read or computed only when they are needed, so that a large model is never in memory twice."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `status` reads checkpoints without importing torch
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape and type are known. Each call of `read` reads or computes its values anew."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> LazyTensor:
        """Wraps a tensor that is in memory already."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to(self, dtype: torch.dtype) -> LazyTensor:
        return LazyTensor(self.shape, dtype, lambda: self.read().to(dtype))


# The values for each of a model's tensors, which are read only when they are written.
UnreadWeights = Mapping["Tensor", LazyTensor]


class LazyTensors(Mapping[str, "Tensor"]):
    """Lazy tensors by name. Looking a name up reads that tensor, while `entries` has them all unread."""

    def __init__(self, entries: Mapping[str, LazyTensor] | Iterable[tuple[str, LazyTensor]] = ()) -> None:
        self.entries = dict(entries)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> LazyTensors:
        """Wraps any mapping of tensors. One that is lazy already is returned as it is."""
        if isinstance(tensors, cls):
            return tensors
        return cls((name, LazyTensor.of(tensor)) for name, tensor in tensors.items())

    def select(self, names: Iterable[str]) -> LazyTensors:
        return LazyTensors((name, self.entries[name]) for name in names)

    def rename(self, old_names: Mapping[str, str]) -> LazyTensors:
        """Returns some of the tensors under new names. `old_names` maps each new name to the present one."""
        return LazyTensors((name, self.entries[old_name]) for name, old_name in old_names.items())

    def __or__(self, other: LazyTensors) -> LazyTensors:
        """Returns the tensors of both. As with dicts, `other` wins where both have a name."""
        return LazyTensors(self.entries | other.entries)

    def __getitem__(self, name: str) -> Tensor:
        return self.entries[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.entries  # Mapping's own version would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)
