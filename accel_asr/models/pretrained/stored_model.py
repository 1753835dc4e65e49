"""Finds each tensor of a transformers model in that model's weight files, without reading any of them."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel_asr.errors import UserError
from accel_asr.models.pretrained import transformers_private
from accel_asr.models.pretrained.building import build_without_weights
from accel_asr.models.pretrained.source import Source
from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.models.weights.tensors import fill, stored_tensors
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    """A pretrained model whose weights are still on disk."""

    model: Any  # its parameters are placeholder tensors, which take no memory
    # The values for each of the model's tensors. A tensor that the files lack, or have in another shape, is absent.
    weights: dict[Tensor, LazyTensor]

    @classmethod
    def open(
        cls, source: Source, auto_class: Any, allow_pickle: bool, may_lack: tuple[str, ...] = (), config: Any = None
    ) -> "StoredModel":
        """Opens the model for a transformers class such as `AutoModelForCTC`. Its weights will be read as fp32.

        The files may lack only tensors whose names contain a string of `may_lack`. `config`, if given, replaces the
        model's own config.
        """
        files = source.open_weights(allow_pickle)
        logger.debug("Opened the weights of %s, as %s.", source.name, auto_class.__name__)
        config = config or source.read_config(source.folder())
        # Building draws a few random numbers, which must not shift the run's own.
        with source.reading("weights"), torch.random.fork_rng(devices=[]):
            model = build_without_weights(auto_class, config)
            saved = transformers_private.convert_saved_tensors(model, files.entries)

        weights: dict[Tensor, LazyTensor] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():  # a tied weight may be saved under any name
            if name in saved and saved[name].shape == tensor.shape:
                weights.setdefault(tensor, saved[name].to(tensor.dtype))
            elif not isinstance(tensor, nn.Parameter) and transformers_private.may_be_unsaved(model, name):
                weights.setdefault(tensor, LazyTensor.of(tensor))
        missing = [name for name, tensor in stored_tensors(model).items() if tensor not in weights]
        required = sorted(name for name in missing if not any(fragment in name for fragment in may_lack))
        if required:
            raise UserError(
                f"{source} lacks weights that fit its config.json, which would stay random: {format_list(required)}."
            )
        return cls(model, weights)

    def pretrained_tensors(self, parts: Mapping[str, nn.Module]) -> Iterator[tuple[str, LazyTensor]]:
        """Yields the stored tensors of some of the model's modules.

        `parts` maps a prefix to a module. Each tensor is named by that prefix and its name within the module.
        """
        for prefix, module in parts.items():
            for name, tensor in module.state_dict(keep_vars=True).items():
                if tensor in self.weights:
                    yield f"{prefix}.{name}", self.weights[tensor]

    def load(self) -> Any:
        """Reads the weights into the model, and returns it."""
        fill(self.weights)
        return self.model
