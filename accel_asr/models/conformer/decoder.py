"""The attention decoder."""

from torch import Tensor, nn

from accel_asr.models.components.attention import KeyPadding, additive_mask, autocast_type
from accel_asr.models.conformer.layers import CrossAttention, FeedForward, SelfAttention, sinusoid_table
from accel_asr.models.conformer.options import ConformerOptions


class DecoderBlock(nn.Module):
    def __init__(self, options: ConformerOptions) -> None:
        super().__init__()
        self.attention = SelfAttention(options.width, options.heads)
        self.cross_attention = CrossAttention(options.width, options.heads)
        self.feed_forward = FeedForward(options.width, options.feed_forward)
        self.dropout = nn.Dropout(options.dropout)

    def forward(self, x: Tensor, memory: Tensor, padding: KeyPadding) -> Tensor:
        x = x + self.dropout(self.attention(x))
        x = x + self.dropout(self.cross_attention(x, memory, padding))
        return x + self.dropout(self.feed_forward(x))


class DecoderBlocks(nn.ModuleList):
    """A list with a forward pass of its own can be replayed as one CUDA graph."""

    def forward(self, x: Tensor, memory: Tensor, padding: KeyPadding) -> Tensor:
        for block in self:
            x = block(x, memory, padding)
        return x


def _with_positions(x: Tensor) -> Tensor:
    return x + sinusoid_table(x.shape[1], x.shape[2], x.device)


class Decoder(nn.Module):
    def __init__(self, options: ConformerOptions, tokens: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, options.width)
        self.dropout = nn.Dropout(options.dropout)
        self.blocks = DecoderBlocks(DecoderBlock(options) for _ in range(options.decoder_layers))
        self.norm = nn.LayerNorm(options.width)
        self.output = nn.Linear(options.width, tokens)

    def forward(self, tokens: Tensor, memory: Tensor, inside: Tensor, last_only: bool = False) -> Tensor:
        """Logits for the token after each of (hypotheses, length) `tokens`."""
        # The encoder's rotary positions are only relative, and the decoder has to know which frames come first.
        x = self.dropout(_with_positions(self.embedding(tokens)))
        memory = _with_positions(memory).to(autocast_type(memory))
        x = self.blocks(x, memory, KeyPadding(mask=additive_mask(inside, memory.dtype)))
        return self.output(self.norm(x[:, -1] if last_only else x))
