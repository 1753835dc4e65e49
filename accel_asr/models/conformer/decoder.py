"""The Conformer's attention decoder: a Transformer decoder that predicts each token from the tokens before it."""

from torch import Tensor, nn

from accel_asr.models.components.attention import KeyPadding, additive_mask, autocast_type
from accel_asr.models.conformer.dropout import Dropout
from accel_asr.models.conformer.layers import CrossAttention, FeedForward, SelfAttention
from accel_asr.models.conformer.options import ConformerOptions
from accel_asr.models.conformer.positions import sinusoid_table


class DecoderBlock(nn.Module):
    """Causal self-attention, attention to the encoder's output, and a feed-forward layer."""

    def __init__(self, options: ConformerOptions) -> None:
        super().__init__()
        self.attention = SelfAttention(options.width, options.heads)
        self.cross_attention = CrossAttention(options.width, options.heads)
        self.feed_forward = FeedForward(options.width, options.feed_forward)
        self.dropout = Dropout(options)

    def forward(self, x: Tensor, encoded: Tensor, padding: KeyPadding) -> Tensor:
        x = x + self.dropout(self.attention(x))  # with no padding given, attention is causal
        x = x + self.dropout(self.cross_attention(x, encoded, padding))
        return x + self.dropout(self.feed_forward(x))


class DecoderBlocks(nn.ModuleList):
    """Runs the blocks in order. Because this list has a `forward`, the trainer can replay it as one CUDA graph."""

    def forward(self, x: Tensor, encoded: Tensor, padding: KeyPadding) -> Tensor:
        for block in self:
            x = block(x, encoded, padding)
        return x


def _add_positions(x: Tensor) -> Tensor:
    return x + sinusoid_table(x.shape[1], x.shape[2], x.device)


class Decoder(nn.Module):
    """The whole decoder, from token ids to logits. It has no key-value cache, so each call reads all the tokens."""

    def __init__(self, options: ConformerOptions, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, options.width)
        self.dropout = Dropout(options)
        self.blocks = DecoderBlocks(DecoderBlock(options) for _ in range(options.decoder_layers))
        self.norm = nn.LayerNorm(options.width)
        self.output = nn.Linear(options.width, vocabulary_size)

    def forward(self, tokens: Tensor, encoded: Tensor, frame_mask: Tensor, last_only: bool = False) -> Tensor:
        """Returns logits for the token that follows each of `tokens`, as (rows, length, vocabulary size).

        `tokens` is (rows, length). In training, each utterance has one row. In a search, it has one row for each of its
        hypotheses, and those rows are consecutive. `encoded` is the encoder's output, (batch, frames, width), and
        `frame_mask` is true for the frames that are not padding. With `last_only`, the result is (rows, vocabulary
        size), for the last position alone.
        """
        x = self.dropout(_add_positions(self.embedding(tokens)))
        # The encoder's rotary positions are only relative, and the decoder has to know which frames come first.
        encoded = _add_positions(encoded).to(autocast_type(encoded))
        x = self.blocks(x, encoded, KeyPadding(mask=additive_mask(frame_mask, encoded.dtype)))
        if last_only:
            x = x[:, -1]
        return self.output(self.norm(x))
