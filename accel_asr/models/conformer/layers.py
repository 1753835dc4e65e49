"""Layers that the encoder and the decoder share."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.components.attention import KeyPadding, attend

Table = Callable[[int, int, torch.device], Tensor]

_MOST_TABLES = 32


def _position_angles(length: int, size: int, device: torch.device) -> Tensor:
    """(length, size / 2), in fp32: half precision cannot tell late positions apart."""
    rates = 10_000 ** -(torch.arange(0, size, 2, device=device) / size)
    return torch.arange(length, device=device)[:, None] * rates


def _kept_between_passes(table: Table) -> Table:
    """A table's first rows do not depend on its length, so one table serves all lengths up to a power of two."""
    cached = functools.lru_cache(_MOST_TABLES)(table)

    @functools.wraps(table)
    def first_rows(length: int, size: int, device: torch.device) -> Tensor:
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():  # such a table is of no use in training
            return table(length, size, device)
        return cached(1 << length.bit_length(), size, device)[:length]

    return first_rows


@_kept_between_passes
def sinusoid_table(length: int, width: int, device: torch.device) -> Tensor:
    """(length, width)."""
    angles = _position_angles(length, width, device)
    return torch.cat([angles.sin(), angles.cos()], -1)


@_kept_between_passes
def rotary_table(length: int, head_size: int, device: torch.device) -> Tensor:
    """(length, 2, head_size): the factors of a vector and of its swapped halves."""
    angles = _position_angles(length, head_size, device)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], 1)


def _rotate(x: Tensor, table: Tensor) -> Tensor:
    """`x` is (batch, length, heads, head size)."""
    cos, sin = table.chunk(2, 1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        # No bias: a key's has no gradient but rounding noise, which Adam would blow up differently on each engine.
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, padding: KeyPadding | None = None, rotary: Tensor | None = None) -> Tensor:
        """With no `padding`, attention is causal."""
        heads = self.query_key_value(self.norm(x)).unflatten(-1, (3 * self.heads, -1))
        if rotary is None:
            query, key, value = heads.chunk(3, 2)
        else:
            query_and_key, value = heads.split([2 * self.heads, self.heads], 2)
            query, key = _rotate(query_and_key, rotary).chunk(2, 2)
        return self.output(attend(query, key, value, padding))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, memory: Tensor, padding: KeyPadding) -> Tensor:
        """`x` may hold several hypotheses per utterance, next to each other. They share its keys and values."""
        query = self.query(self.norm(x)).reshape(len(memory), -1, self.heads, x.shape[-1] // self.heads)
        key, value = self.key_value(memory).unflatten(-1, (2 * self.heads, -1)).chunk(2, 2)
        return self.output(attend(query, key, value, padding).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, hidden)
        self.output = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.silu(self.expand(self.norm(x))))
