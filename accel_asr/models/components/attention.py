"""Keeping attention away from padding, in the form that the fused kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_MASK_ALIGNMENT = 16  # torch copies a mask whose rows start elsewhere, in every layer that gets it
# In shorter rows attention is under a twentieth of a Conformer block's arithmetic, and torch's call of the packed
# flash kernel goes through Python, which a small step cannot afford.
_LEAST_FLASH_FRAMES = 256
_FLASH_HEAD_SIZES = range(8, 129, 8)


def autocast_type(x: Tensor) -> torch.dtype:
    """What a matrix product would cast `x` to. A tensor that several products read is best cast only once."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def additive_mask(inside: Tensor, dtype: torch.dtype) -> Tensor:
    """(batch, frames) to (batch, 1, 1, frames). torch would convert a boolean mask to this in every layer."""
    frames = inside.shape[1]
    if inside.is_cuda:
        inside = F.pad(inside, (0, -frames % _MASK_ALIGNMENT))
    mask = torch.zeros_like(inside, dtype=dtype).masked_fill_(~inside, -torch.inf)
    return mask[:, None, None, :frames]


class KeyPadding(NamedTuple):
    """Which frames self-attention may read. It has one of its two fields."""

    mask: Tensor | None = None
    boundaries: Tensor | None = None  # of the sequences in the flattened batch, for the flash kernel

    @classmethod
    def of(cls, inside: Tensor, head_size: int, dtype: torch.dtype) -> "KeyPadding":
        """The flash kernel takes no mask. So each row's speech is one sequence to it, and its padding is another."""
        if not _takes_flash(inside, head_size, dtype):
            return cls(mask=additive_mask(inside, dtype))
        speech = inside.sum(1)
        lengths = torch.stack([speech, inside.shape[1] - speech], 1).flatten()
        return cls(boundaries=F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)))


def _takes_flash(inside: Tensor, head_size: int, dtype: torch.dtype) -> bool:
    return (
        inside.is_cuda
        and inside.shape[1] >= _LEAST_FLASH_FRAMES
        and dtype in (torch.bfloat16, torch.float16)
        and head_size in _FLASH_HEAD_SIZES
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(inside.device) >= (8, 0)
    )


def attend(query: Tensor, key: Tensor, value: Tensor, padding: KeyPadding | None) -> Tensor:
    """From (batch, length, heads, head size) to (batch, length, width). With no `padding`, attention is causal."""
    if padding is not None and padding.boundaries is not None:
        from torch.nn.attention.varlen import varlen_attn

        rows, length = query.shape[:2]
        query, key, value = (part.flatten(0, 1) for part in (query, key, value))
        packed = varlen_attn(query, key, value, padding.boundaries, padding.boundaries, length, length)
        return packed.view(rows, length, -1)  # type: ignore[union-attr]
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    mask = None if padding is None else padding.mask
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None).transpose(1, 2).flatten(2)
