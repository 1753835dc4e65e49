"""The Conformer encoder, and the protocol for putting another in its place."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.components.attention import KeyPadding, autocast_type
from accel_asr.models.components.features import length_mask
from accel_asr.models.conformer.layers import FeedForward, SelfAttention, rotary_table
from accel_asr.models.conformer.options import ConformerOptions

Count = TypeVar("Count", int, Tensor)


class Encoder(nn.Module):
    """Subclass this for `model.encoder`.

    `forward(features, frames)` takes (batch, frames, mel_bins) features, zero beyond each length in `frames`, and
    returns (batch, output frames, width).
    """

    def __init__(self, options: ConformerOptions) -> None:
        super().__init__()

    @staticmethod
    def output_frames(frames: Count, options: ConformerOptions) -> Count:
        """How many frames come out. The trainer asks before it builds the model, to see what CTC can align."""
        return (frames + options.subsampling - 1) // options.subsampling


class Subsampling(nn.Module):
    def __init__(self, options: ConformerOptions) -> None:
        super().__init__()
        self.margin = options.subsampling - 1
        channels, bins, layers = 1, options.mel_bins, list[nn.Module]()
        for _ in range(options.subsampling.bit_length() - 1):
            layers += [nn.Conv2d(channels, options.subsampling_channels, 3, stride=2), nn.ReLU()]
            channels, bins = options.subsampling_channels, (bins - 1) // 2
        self.convolutions = nn.Sequential(*layers)
        self.output = nn.Linear(channels * bins, options.width)
        # torch's own first weights would shrink the speech at each layer, until the blocks' biases drown it.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        # Padding the input once, and no layer, shows each utterance the same zeros at its end in any batch.
        x = F.pad(features, (0, 0, self.margin, self.margin))[..., None].permute(0, 3, 1, 2)  # channels last
        return self.output(self.convolutions(x).permute(0, 2, 3, 1).flatten(2))


class Convolution(nn.Module):
    """Layer normalisation stands in for the paper's batch normalisation, which would tie results to the batch."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 2 * width)
        self.depthwise = nn.Conv2d(width, width, (1, kernel), padding=(0, kernel // 2), groups=width)
        self.inner_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, inside: Tensor) -> Tensor:
        x = F.glu(self.gate(self.norm(x))) * inside[..., None]
        return self.output(F.silu(self.inner_norm(self._along_time(x))))

    def _along_time(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            # A compiled convolution holds for one length only. These products hold for all, and are fused.
            taps, length = self.depthwise.weight.flatten(1).unbind(1), x.shape[1]
            x = F.pad(x, (0, 0, len(taps) // 2, len(taps) // 2))
            return sum((x[:, shift : shift + length] * tap for shift, tap in enumerate(taps)), self.depthwise.bias)  # type: ignore[return-value, type-var]
        # As a channels-last image of height 1, (batch, frames, width) needs no copy.
        return self.depthwise(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)


class ConformerBlock(nn.Module):
    def __init__(self, options: ConformerOptions) -> None:
        super().__init__()
        self.first_feed_forward = FeedForward(options.width, options.feed_forward)
        self.attention = SelfAttention(options.width, options.heads)
        self.convolution = Convolution(options.width, options.kernel)
        self.last_feed_forward = FeedForward(options.width, options.feed_forward)
        self.norm = nn.LayerNorm(options.width)
        self.dropout = nn.Dropout(options.dropout)
        with torch.no_grad():  # a new block passes its input on, all but unchanged
            for part in (self.first_feed_forward, self.attention, self.convolution, self.last_feed_forward):
                part.output.weight.mul_(0.1)
                part.output.bias.zero_()

    def forward(self, x: Tensor, inside: Tensor, padding: KeyPadding, rotary: Tensor) -> Tensor:
        x = torch.add(x, self.dropout(self.first_feed_forward(x)), alpha=0.5)
        x = x + self.dropout(self.attention(x, padding, rotary))
        x = x + self.dropout(self.convolution(x, inside))
        return self.norm(torch.add(x, self.dropout(self.last_feed_forward(x)), alpha=0.5))


class EncoderBlocks(nn.ModuleList):
    """A list with a forward pass of its own can be replayed as one CUDA graph."""

    def forward(self, x: Tensor, inside: Tensor, padding: KeyPadding, rotary: Tensor, with_middle: bool) -> Tensor:
        for number, block in enumerate(self, 1):
            x = block(x, inside, padding, rotary)
            if number == len(self) // 2:
                middle = x
        return torch.cat([x, middle]) if with_middle else x


class ConformerEncoder(Encoder):
    def __init__(self, options: ConformerOptions) -> None:
        super().__init__(options)
        self.options = options
        self.subsampling = Subsampling(options)
        self.dropout = nn.Dropout(options.dropout)
        self.blocks = EncoderBlocks(ConformerBlock(options) for _ in range(options.layers))

    def forward(self, features: Tensor, frames: Tensor, with_middle: bool = False) -> Tensor:
        """`with_middle` appends the middle block's output, as more rows."""
        x = self.dropout(self.subsampling(features).float())  # the residual stream stays fp32 under autocast
        inside = length_mask(self.output_frames(frames, self.options), x.shape[1])
        head_size, dtype = self.options.width // self.options.heads, autocast_type(x)
        rotary = rotary_table(x.shape[1], head_size, x.device).to(dtype)
        return self.blocks(x, inside, KeyPadding.of(inside, head_size, dtype), rotary, with_middle)
