"""Speeds up autocast with half-precision copies of the trained weights, which are made once for each optimizer step.

Autocast casts each weight in each micro-batch, and casts each gradient back. That is two kernel launches for every
tensor. Here a group of tensors shares one launch in each direction. The optimizer still steps the fp32 weights, and
the results are those of plain autocast, bit for bit.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.utils import torch_private

# Layers are added to a group until its weights have this many elements. The backward pass delivers all gradients of a
# group at once. This is about the size of one of DDP's buckets, so DDP can still send gradients during that pass.
_GROUP_ELEMENTS = 6_000_000

_CONVOLUTIONS: dict[type, Any] = {nn.Conv1d: F.conv1d, nn.Conv2d: F.conv2d}


def _cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Returns a copy of each tensor in `dtype`. All the copies together take one kernel launch."""
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch_private.copy_tensors(copies, list(tensors))
    return copies


class _WeightGroup:
    """The fp32 weights of some neighbouring layers, which are cast together, and their half-precision copies."""

    def __init__(self, weights: Sequence[Tensor], dtype: torch.dtype) -> None:
        self._weights = weights
        self._dtype = dtype
        self.copies: list[Tensor] = []  # made once in each optimizer step, and not part of any autograd graph
        # Maps each weight to its copy as a node of the current micro-batch's graph. See `_LinkToWeights`.
        self._linked_copies: dict[Tensor, Tensor] = {}
        self._micro_batches_left = 0  # how many micro-batches of this step come after the current one

    def start_step(self, micro_batches: int) -> None:
        self._micro_batches_left = micro_batches

    def start_micro_batch(self) -> None:
        self._linked_copies = {}
        self._micro_batches_left -= 1

    @property
    def is_last_micro_batch(self) -> bool:
        return self._micro_batches_left == 0

    def free_copies(self) -> None:
        self.copies = []
        self._linked_copies = {}

    def get_copy(self, weight: Tensor | None) -> Tensor | None:
        """Returns the weight's half-precision copy, whose gradient flows back to the weight.

        The first call in a step casts all the weights of the group. A frozen weight or an absent bias has no copy, and
        is returned as it is.
        """
        if not self.copies:
            with torch.no_grad():
                self.copies = _cast_all(self._weights, self._dtype)
        # The link is made at the group's first use, since autograd works from the newest node to the oldest. A link
        # from the start of the pass would hold this group's gradients back until the whole backward pass was done.
        if not self._linked_copies:
            linked = _LinkToWeights.apply(self, *self._weights)
            self._linked_copies = dict(zip(self._weights, linked, strict=True))
        if weight is None:
            return None
        return self._linked_copies.get(weight, weight)


class _LinkToWeights(torch.autograd.Function):
    """Presents a group's copies to autograd as a cast of its weights, so that their gradients reach the weights."""

    @staticmethod
    def forward(ctx: Any, group: _WeightGroup, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.set_materialize_grads(False)  # a layer that the pass skipped gets no gradient, instead of zeros
        return tuple(copy.detach() for copy in group.copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.group.is_last_micro_batch:  # the fp32 gradients can then reuse the memory of the copies
            ctx.group.free_copies()
        present = [gradient for gradient in gradients if gradient is not None]
        in_fp32 = iter(_cast_all(present, torch.float32))
        weight_gradients = [None if gradient is None else next(in_fp32) for gradient in gradients]
        return None, *weight_gradients  # None is the gradient of the argument `group`


def _find_castable_weights(layer: nn.Module) -> list[Tensor]:
    """Returns the trained fp32 weight and bias of a linear layer or a convolution that runs torch's own `forward`.

    Any other layer gives an empty list, and is left to autocast.
    """
    # `HalfWeights._forward` calls `F.conv1d` or `F.conv2d` directly, and those can pad only with zeros.
    is_convolution = type(layer) in _CONVOLUTIONS and layer.padding_mode == "zeros"
    if type(layer) is not nn.Linear and not is_convolution:
        return []
    if "forward" in vars(layer):  # other code has replaced this layer's `forward`, so it may compute something else
        return []
    return [weight for weight in layer.parameters() if weight.requires_grad and weight.dtype == torch.float32]


def _group_layers(model: nn.Module) -> list[list[nn.Module]]:
    """Splits the layers that have castable weights, in the model's order, into groups of about `_GROUP_ELEMENTS`."""
    groups = []
    layers: list[nn.Module] = []
    elements = 0
    for layer in model.modules():
        weights = _find_castable_weights(layer)
        if not weights:
            continue
        layers.append(layer)
        elements += sum(weight.numel() for weight in weights)
        if elements >= _GROUP_ELEMENTS:
            groups.append(layers)
            layers = []
            elements = 0
    if layers:
        groups.append(layers)
    return groups


class HalfWeights:
    """Replaces the `forward` of a model's linear layers and convolutions with one that uses half-precision copies.

    The copies are used only inside `step` and under autocast. At any other time the layers work as before.
    """

    def __init__(self, model: nn.Module, device_type: str, dtype: torch.dtype) -> None:
        self._device_type = device_type
        self._dtype = dtype
        self._in_step = False
        self._groups: list[_WeightGroup] = []
        for layers in _group_layers(model):
            weights = [weight for layer in layers for weight in _find_castable_weights(layer)]
            group = _WeightGroup(list(dict.fromkeys(weights)), dtype)  # a tied weight is listed once
            self._groups.append(group)
            for layer in layers:
                layer.forward = functools.partial(self._forward, layer, group)
        model.register_forward_pre_hook(self._start_micro_batch)

    @contextmanager
    def step(self, micro_batches: int) -> Iterator[None]:
        """Encloses the forward and backward passes of one optimizer step, and frees the copies at their end."""
        self._in_step = True
        for group in self._groups:
            group.start_step(micro_batches)
        try:
            yield
        finally:
            self._in_step = False
            for group in self._groups:
                group.free_copies()

    def _start_micro_batch(self, *hook_arguments: object) -> None:
        for group in self._groups:
            group.start_micro_batch()

    def _should_use_copies(self) -> bool:
        """Returns False outside a step, and where the model turns off gradients or autocast, or picks another dtype."""
        return (
            self._in_step
            and torch.is_grad_enabled()
            and torch.is_autocast_enabled(self._device_type)
            and torch.get_autocast_dtype(self._device_type) == self._dtype
        )

    def _forward(self, layer: Any, group: _WeightGroup, input: Tensor) -> Tensor:
        """Computes what the layer's own `forward` would, from the copies of its weight and bias."""
        if not self._should_use_copies():
            return type(layer).forward(layer, input)
        weight: Any = group.get_copy(layer.weight)
        bias = group.get_copy(layer.bias)
        if type(layer) is nn.Linear:
            return F.linear(input, weight, bias)
        convolve = _CONVOLUTIONS[type(layer)]
        return convolve(input, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
