"""Blends tuned weights with those that the run began with, which brings back much of what fine-tuning forgot.

The "base" in this file is the model before the first step: the pretrained one, or that of `model.init_from`.
The "base weight" is its share in a blend, so 0 gives the tuned model and 1 the base.
"""

import functools
import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accel_asr.models.builtin import NewEntries
from accel_asr.models.weights.files import weight_files
from accel_asr.models.weights.lazy import LazyTensor, LazyTensors
from accel_asr.models.weights.streaming import open_tensors, tensor_bytes
from accel_asr.models.weights.tensors import is_adapter, is_adapter_output
from accel_asr.run_dir.layout import RunDir

NO_BASE = ""  # the digest of a run that has nothing to blend with

_SAMPLED_VALUES = 1024  # of each tensor, for the digest


@dataclass(frozen=True)
class BaseWeights:
    """What the base has for the tensors that a run trains."""

    tensors: LazyTensors  # NaN marks the rows or columns of new tokens, for which the base has nothing
    # The second matrix of each new LoRA adapter. It began at zero, so scaling it scales the adapter's whole update.
    adapter_outputs: list[str]
    has_new_layers: bool  # whether a layer such as a head began at random, so that the base cannot transcribe

    @classmethod
    def of(
        cls, trained_names: Collection[str], first_weights: LazyTensors, new_entries: Mapping[str, NewEntries]
    ) -> "BaseWeights":
        """`first_weights` are the tensors that a new run loads. The run's other tensors begin at random.

        `new_entries` gives the parts of those tensors that were made up for new tokens.
        """
        loaded = {name for name in trained_names if name in first_weights and new_entries.get(name) is not ...}
        tensors = first_weights.select(sorted(loaded)).entries
        for name in loaded & new_entries.keys():
            tensors[name] = replace(
                tensors[name], read=functools.partial(_read_marked, tensors[name], new_entries[name])
            )
        new_names = sorted(set(trained_names) - loaded)
        return cls(
            tensors=LazyTensors(tensors),
            adapter_outputs=[name for name in new_names if is_adapter_output(name)],
            has_new_layers=not all(map(is_adapter, new_names)),
        )

    @property
    def is_empty(self) -> bool:
        """Whether a blend would change nothing, as in a model that is trained from scratch."""
        return not (self.tensors or self.adapter_outputs)

    def digest(self) -> str:
        """Returns a hash of a sample of the values, by which a later blend knows that it has the same base."""
        if self.is_empty:
            return NO_BASE
        digest = hashlib.sha256()
        for name in self.tensors:
            tensor = self.tensors[name]
            stride = tensor.numel() // _SAMPLED_VALUES + 1
            digest.update(tensor_bytes(tensor.flatten()[::stride].clone()))
        return digest.hexdigest()

    def blend(self, tuned: LazyTensors, weight: float) -> LazyTensors:
        """Returns those of the tuned tensors that a blend changes. Each is computed when it is read."""
        return LazyTensors(
            (name, replace(tuned.entries[name], read=functools.partial(self._read_blended, tuned, name, weight)))
            for name in (*self.tensors, *self.adapter_outputs)
        )

    def _read_blended(self, tuned: LazyTensors, name: str, weight: float) -> Tensor:
        tensor = tuned[name]
        if not tensor.is_floating_point():  # a counter
            return tensor
        if name not in self.tensors:
            return tensor * (1 - weight)
        base = self.tensors[name].to(tensor.dtype)
        return torch.where(base.isnan(), tensor, torch.lerp(tensor, base, weight))


def _read_marked(unread: LazyTensor, new_entries: NewEntries) -> Tensor:
    tensor = unread.read().clone()
    tensor[new_entries] = torch.nan
    return tensor


def read_first_weights(run: RunDir) -> LazyTensors:
    """Returns the run's own copy of `BaseWeights.tensors`. It is empty if a hub has them, or if nothing is blended."""
    return open_tensors(weight_files(run.first_weights))
