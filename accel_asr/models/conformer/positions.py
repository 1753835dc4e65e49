"""Position tables: rotary ones for the encoder's self-attention, and sinusoids for the decoder."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

TableFunction = Callable[[int, int, torch.device], Tensor]  # takes a length, a vector size and a device

_MAX_CACHED_TABLES = 32
_WAVELENGTH_BASE = 10_000


def _compute_angles(length: int, size: int, device: torch.device) -> Tensor:
    """Returns (length, size / 2) angles. They are fp32, because half precision cannot tell late positions apart."""
    frequencies = _WAVELENGTH_BASE ** -(torch.arange(0, size, 2, device=device) / size)
    return torch.arange(length, device=device)[:, None] * frequencies


def _cache_table(compute_table: TableFunction) -> TableFunction:
    """Decorates a table function so that forward passes reuse its results.

    A table's rows do not depend on its length. So the cache holds tables whose lengths are powers of two, and a caller
    gets the first rows of one.
    """
    cached_table = functools.lru_cache(_MAX_CACHED_TABLES)(compute_table)

    @functools.wraps(compute_table)
    def get_table(length: int, size: int, device: torch.device) -> Tensor:
        # A tensor that is made while compiling or in inference mode cannot be used by a later training step.
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return compute_table(length, size, device)
        return cached_table(1 << length.bit_length(), size, device)[:length]

    return get_table


@_cache_table
def sinusoid_table(length: int, width: int, device: torch.device) -> Tensor:
    """Returns (length, width) absolute position encodings: the sines, and then the cosines."""
    angles = _compute_angles(length, width, device)
    return torch.cat([angles.sin(), angles.cos()], -1)


@_cache_table
def rotary_table(length: int, head_size: int, device: torch.device) -> Tensor:
    """Returns the (length, 2, head_size) table for `apply_rotary`.

    RoPE turns a vector with the halves (a, b) into (a, b) * (cos, cos) + (b, a) * (-sin, sin). At each position, the
    table's row 0 is (cos, cos), and its row 1 is (-sin, sin).
    """
    angles = _compute_angles(length, head_size, device)
    cos = angles.cos()
    sin = angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], 1)


def apply_rotary(x: Tensor, table: Tensor) -> Tensor:
    """Returns queries or keys, (batch, length, heads, head size), rotated by their positions (RoPE)."""
    cos, signed_sin = table.chunk(2, 1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)  # the roll swaps the two halves
