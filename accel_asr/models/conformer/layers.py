"""The attention and feed-forward layers of the Conformer's encoder and decoder.

Each layer starts with a layer normalisation, and maps (batch, length, width) to the same shape. The block that holds
it adds the dropout and the residual connection.
"""

from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.components.attention import KeyPadding, attend
from accel_asr.models.conformer.positions import apply_rotary


class SelfAttention(nn.Module):
    """Multi-head self-attention, with one projection for the queries, keys and values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        # There is no bias, because the gradient of a key's bias is only rounding noise. Adam would scale that noise
        # up to full steps, and results would then differ between DDP, FSDP and DeepSpeed.
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, padding: KeyPadding | None = None, rotary: Tensor | None = None) -> Tensor:
        """Attends causally if `padding` is None. `rotary`, if given, is a table of rotary positions."""
        # (batch, length, 3 * heads, head size)
        projected = self.query_key_value(self.norm(x)).unflatten(-1, (3 * self.heads, -1))
        if rotary is None:
            query, key, value = projected.chunk(3, 2)
        else:
            query_and_key, value = projected.split([2 * self.heads, self.heads], 2)
            query, key = apply_rotary(query_and_key, rotary).chunk(2, 2)
        return self.output(attend(query, key, value, padding))


class CrossAttention(nn.Module):
    """Multi-head attention from the decoder's tokens to the encoder's output."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)  # no bias, as in `SelfAttention`
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, encoded: Tensor, padding: KeyPadding) -> Tensor:
        """Attends from `x`, (batch * hypotheses, length, width), to `encoded`, (batch, frames, width).

        The hypotheses of an utterance are consecutive rows of `x`. They are joined into one long row of queries, so
        that they share the utterance's keys and values.
        """
        head_size = x.shape[-1] // self.heads
        query = self.query(self.norm(x)).reshape(len(encoded), -1, self.heads, head_size)
        key, value = self.key_value(encoded).unflatten(-1, (2 * self.heads, -1)).chunk(2, 2)
        return self.output(attend(query, key, value, padding).reshape(x.shape))


class FeedForward(nn.Module):
    """Two linear layers with a SiLU between them."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, hidden_width)
        self.output = nn.Linear(hidden_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.silu(self.expand(self.norm(x))))
