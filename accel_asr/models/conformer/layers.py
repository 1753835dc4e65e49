"""Layers that the encoder and the decoder share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def position_angles(length: int, size: int, device: torch.device) -> Tensor:
    """(length, size / 2), in fp32: half precision cannot tell late positions apart."""
    rates = 10_000 ** -(torch.arange(0, size, 2, device=device) / size)
    return torch.arange(length, device=device)[:, None] * rates


def rotary_table(length: int, head_size: int, device: torch.device) -> Tensor:
    """(2, length, head_size): the factors of a vector and of its swapped halves."""
    angles = position_angles(length, head_size, device)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def _rotate(x: Tensor, table: Tensor) -> Tensor:
    cos, sin = table.to(x.dtype)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """(batch, length, parts * width) to (parts, batch, heads, length, head size)."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


def _attend(query: Tensor, key: Tensor, value: Tensor, inside: Tensor | None) -> Tensor:
    """Fused attention over the keys marked in `inside`, or causal if there is no such mask."""
    mask = None if inside is None else inside[:, None, None, :]
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        # No bias: a key's has no gradient but rounding noise, which Adam would blow up differently on each engine.
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, inside: Tensor | None = None, rotary: Tensor | None = None) -> Tensor:
        query, key, value = _split_heads(self.query_key_value(self.norm(x)), 3, self.heads)
        if rotary is not None:
            query, key = _rotate(query, rotary), _rotate(key, rotary)
        return self.output(_attend(query, key, value, inside))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, memory: Tensor, inside: Tensor) -> Tensor:
        """`x` may hold several hypotheses per utterance, next to each other. They share its keys and values."""
        (query,) = _split_heads(self.query(self.norm(x)).reshape(len(memory), -1, x.shape[-1]), 1, self.heads)
        key, value = _split_heads(self.key_value(memory), 2, self.heads)
        return self.output(_attend(query, key, value, inside).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, hidden)
        self.output = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.silu(self.expand(self.norm(x))))
