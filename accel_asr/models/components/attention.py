"""Scaled dot-product attention that ignores padded frames.

The padding is converted once per forward pass into the form that torch's fused kernels take, and all layers share it.
That form is an additive mask or, for the flash kernel on a GPU, a list of sequence boundaries.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_asr.engine.devices import is_amd_with_avx512

# On a GPU, torch copies a mask in every layer unless each of its rows starts at a multiple of this many elements.
_MASK_ALIGNMENT = 16
# Below this length, the flash kernel costs more than it saves. Attention is then under a twentieth of a Conformer
# block's arithmetic, and torch calls the variable-length flash kernel through Python, which slows a small step.
_MIN_FLASH_FRAMES = 256
_FLASH_HEAD_SIZES = range(8, 129, 8)
_MIN_FLASH_CAPABILITY = (8, 0)  # NVIDIA Ampere
# Attention by plain products holds all its scores in memory, so their number is limited.
_MAX_KEYS_WITH_GRADIENT = 512  # the backward pass needs every layer's scores
_MAX_SCORES_OF_A_ROW = 2**26
_SCORES_OF_A_CHUNK = 2**22  # these stay in the cache


def autocast_type(x: Tensor) -> torch.dtype:
    """Returns the dtype that autocast would give `x` in a matrix product, or its own dtype if autocast is off.

    Autocast casts an input again for each product. A caller whose tensor feeds several products casts it once instead.
    """
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype


def additive_mask(frame_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a (batch, 1, 1, frames) mask to add to attention scores: 0 for a real frame, and -inf for padding.

    `frame_mask` is (batch, frames), and true for real frames. torch also accepts a boolean mask, but would convert it
    to this form again in every layer.
    """
    frames = frame_mask.shape[1]
    if frame_mask.is_cuda:
        frame_mask = F.pad(frame_mask, (0, -frames % _MASK_ALIGNMENT))  # up to the next multiple
    mask = torch.zeros_like(frame_mask, dtype=dtype).masked_fill_(~frame_mask, -torch.inf)
    return mask[:, None, None, :frames]  # a view, so its rows stay aligned


class KeyPadding(NamedTuple):
    """Tells attention which keys are padding. Exactly one of the two fields is set."""

    mask: Tensor | None = None  # from `additive_mask`
    # For the flash kernel: (2 * batch + 1,) offsets into the flattened batch, where each row's speech and padding
    # start. Two rows of 5 frames, of which 3 and 4 are speech, give [0, 3, 5, 9, 10].
    boundaries: Tensor | None = None

    @classmethod
    def of(cls, frame_mask: Tensor, head_size: int, dtype: torch.dtype) -> "KeyPadding":
        """Returns the padding for self-attention, from a (batch, frames) mask that is true for real frames.

        The flash kernel takes no mask, but it keeps sequences apart. So each row is given to it as two sequences: the
        speech, and the padding after it.
        """
        if not _can_use_flash(frame_mask, head_size, dtype):
            return cls(mask=additive_mask(frame_mask, dtype))
        speech_lengths = frame_mask.sum(1)
        padding_lengths = frame_mask.shape[1] - speech_lengths
        lengths = torch.stack([speech_lengths, padding_lengths], 1).flatten()
        return cls(boundaries=F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)))


def _can_use_flash(frame_mask: Tensor, head_size: int, dtype: torch.dtype) -> bool:
    return (
        frame_mask.is_cuda
        and frame_mask.shape[1] >= _MIN_FLASH_FRAMES
        and dtype in (torch.bfloat16, torch.float16)
        and head_size in _FLASH_HEAD_SIZES
        and torch.version.hip is None  # not an AMD GPU
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(frame_mask.device) >= _MIN_FLASH_CAPABILITY
    )


def attend(query: Tensor, key: Tensor, value: Tensor, padding: KeyPadding | None) -> Tensor:
    """Returns the attention output, (batch, length, heads * head size). If `padding` is None, attention is causal.

    `query`, `key` and `value` are (batch, length, heads, head size).
    """
    if padding is not None and padding.boundaries is not None:
        return _attend_with_flash(query, key, value, padding.boundaries)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    mask = None if padding is None else padding.mask
    return attend_by_head(query, key, value, mask, is_causal=mask is None).transpose(1, 2).flatten(2)


def attend_by_head(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0, is_causal: bool = False
) -> Tensor:
    """Returns `F.scaled_dot_product_attention` of (batch, heads, length, head size) tensors. `mask` is additive."""
    _, heads, length, head_size = query.shape
    key_count = key.shape[2]
    if dropout or not _gains_by_plain_products(query, key_count):
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout, is_causal=is_causal)
    if is_causal:
        mask = query.new_full((1, 1, length, key_count), -torch.inf).triu(1)
    rows = max(1, _SCORES_OF_A_CHUNK // (heads * length * key_count))
    queries = (query * head_size**-0.5).split(rows)
    masks = [None] * len(queries) if mask is None else mask.expand(len(query), -1, -1, -1).split(rows)
    chunks = zip(queries, key.split(rows), value.split(rows), masks, strict=True)
    return torch.cat([_attend_by_plain_products(*chunk) for chunk in chunks])


def _gains_by_plain_products(query: Tensor, key_count: int) -> bool:
    """torch's fused CPU kernel multiplies with MKL. On AMD's cores, that is no faster in bf16 than in fp32."""
    if query.device.type != "cpu" or query.dtype != torch.bfloat16 or torch.compiler.is_compiling():
        return False
    if torch.is_grad_enabled() and key_count > _MAX_KEYS_WITH_GRADIENT:
        return False
    return query.shape[1] * query.shape[2] * key_count <= _MAX_SCORES_OF_A_ROW and is_amd_with_avx512()


def _attend_by_plain_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    scores = query @ key.mT
    return (scores if mask is None else scores + mask).softmax(-1) @ value


def _attend_with_flash(query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    batch, length = query.shape[:2]
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    # The boundaries and the greatest sequence length are each given twice: for the queries, and for the keys.
    attended = varlen_attn(query, key, value, boundaries, boundaries, length, length)
    return attended.view(batch, length, -1)  # type: ignore[union-attr]
