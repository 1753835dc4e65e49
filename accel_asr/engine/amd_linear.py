"""Runs fp32 linear layers through oneDNN on AMD cores with AVX-512, where that is twice as fast.

torch gives fp32 matrix products to Intel's MKL, which leaves AVX-512 unused on AMD's cores.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.engine.devices import is_amd_with_avx512
from accel_asr.utils.torch_private import onednn_linear

# oneDNN generates code for each new shape. That costs more than a product with fewer multiplications can gain.
_MIN_MULTIPLICATIONS = 2**24


def speed_up_linear_layers(model: nn.Module, device: torch.device) -> None:
    """Replaces the `forward` of the model's plain linear layers, on a device where that gains."""
    if device.type != "cpu" or not is_amd_with_avx512():
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and "forward" not in vars(layer):
            layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    is_fp32 = input.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_fp32 or torch.compiler.is_compiling() or input.numel() * layer.out_features < _MIN_MULTIPLICATIONS:
        return F.linear(input, layer.weight, layer.bias)
    output = _Linear.apply(input.reshape(-1, input.shape[-1]), layer.weight, layer.bias)
    return output.view(*input.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    """`F.linear` of a matrix. With more dimensions the output would be a view, which autograd lets nobody change."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen layer has no use for its input, and keeping it would cost a LoRA run much memory.
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        input, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            onednn_linear(gradient, weight.T) if needs_input else None,
            onednn_linear(gradient.T, input.T) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )
