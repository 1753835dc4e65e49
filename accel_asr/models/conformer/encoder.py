"""The Conformer encoder (Gulati et al., 2020), and `Encoder`, the base class for a user's replacement.

It differs from the paper in two ways: attention has rotary positions, and the convolution module has layer
normalisation. An utterance's output does not depend on its padding or on the other rows of its batch.
"""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.components.attention import KeyPadding, autocast_type
from accel_asr.models.components.features import length_mask
from accel_asr.models.conformer.dropout import Dropout
from accel_asr.models.conformer.layers import FeedForward, SelfAttention
from accel_asr.models.conformer.options import ConformerOptions
from accel_asr.models.conformer.packing import apply_to_real_frames
from accel_asr.models.conformer.positions import rotary_table
from accel_asr.models.conformer.subsampling import Subsampling

Count = TypeVar("Count", int, Tensor)  # one number of frames, or a tensor with one for each row

# In bf16, oneDNN's channels-last convolution can hang forever if the kernel is longer than this (torch 2.11 to 2.13).
# Whether it does depends on the batch's shape and the number of threads.
_MAX_CHANNELS_LAST_KERNEL = 13

_INITIAL_BRANCH_SCALE = 0.1


class Encoder(nn.Module):
    """The base class of the encoders that `model.encoder` can name.

    A subclass defines `forward(features, frames)`. `features` is (batch, frames, mel_bins) and zero in the padding, and
    `frames` has each row's length. It returns (batch, output frames, width).
    """

    def __init__(self, options: ConformerOptions) -> None:
        super().__init__()

    @staticmethod
    def output_frames(frames: Count, options: ConformerOptions) -> Count:
        """Returns the number of output frames for that many input frames, rounded up.

        It is static because the trainer calls it before building the model, to find rows that are too short for CTC.
        """
        return (frames + options.subsampling - 1) // options.subsampling


class Convolution(nn.Module):
    """The Conformer's convolution module: a gated linear unit, a depthwise convolution over time, and a projection.

    Layer normalisation replaces the paper's batch normalisation, which would make results depend on the batch.
    """

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 2 * width)
        self.depthwise = nn.Conv2d(width, width, (1, kernel), padding=(0, kernel // 2), groups=width)
        self.inner_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, frame_mask: Tensor) -> Tensor:
        x = F.glu(self.gate(self.norm(x))) * frame_mask[..., None]  # so that padding does not leak into real frames
        # `is_compiling` is also true during an ONNX export, which keeps the real convolution.
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            x = self._convolve_by_shifting(x)
        else:
            x = self._convolve(x)
        return self.output(F.silu(self.inner_norm(x)))

    def _convolve(self, x: Tensor) -> Tensor:
        """Applies the depthwise convolution to (batch, frames, width).

        That tensor already has the memory layout of a channels-last image of height 1, so it usually needs no copy.
        """
        image = x[:, None].permute(0, 3, 1, 2)  # (batch, width, 1, frames)
        if x.is_cpu and x.dtype != torch.float32 and self.depthwise.kernel_size[1] > _MAX_CHANNELS_LAST_KERNEL:
            image = image.contiguous()  # this copy is channels-first, which oneDNN convolves with other code
        return self.depthwise(image).permute(0, 2, 3, 1).squeeze(1)

    def _convolve_by_shifting(self, x: Tensor) -> Tensor:
        """Computes the same convolution as a sum of shifted products, for `torch.compile`.

        A real convolution would be compiled again for each length. These products are compiled once, into one kernel.
        """
        taps = self.depthwise.weight.flatten(1).unbind(1)  # one (width,) vector for each position in the kernel
        length = x.shape[1]
        x = F.pad(x, (0, 0, len(taps) // 2, len(taps) // 2))
        total = self.depthwise.bias
        assert total is not None
        for shift, tap in enumerate(taps):
            total = total + x[:, shift : shift + length] * tap
        return total


class ConformerBlock(nn.Module):
    """Half a feed-forward step, self-attention, convolution, another half step, and a layer normalisation."""

    def __init__(self, options: ConformerOptions) -> None:
        super().__init__()
        self.first_feed_forward = FeedForward(options.width, options.feed_forward)
        self.attention = SelfAttention(options.width, options.heads) if options.attention else None
        self.convolution = Convolution(options.width, options.kernel)
        self.last_feed_forward = FeedForward(options.width, options.feed_forward)
        self.norm = nn.LayerNorm(options.width)
        self.dropout = Dropout(options)
        # The residual branches start small, so that an untrained block passes its input on almost unchanged.
        with torch.no_grad():
            for branch in (self.first_feed_forward, self.attention, self.convolution, self.last_feed_forward):
                if branch is not None:
                    branch.output.weight.mul_(_INITIAL_BRANCH_SCALE)
                    branch.output.bias.zero_()

    def forward(self, x: Tensor, frame_mask: Tensor, padding: KeyPadding, rotary: Tensor) -> Tensor:
        """Transforms (batch, frames, width). The convolution reads `frame_mask`, and attention reads `padding`."""
        x = torch.add(x, self.dropout(apply_to_real_frames(self.first_feed_forward, x, frame_mask)), alpha=0.5)
        if self.attention is not None:
            x = x + self.dropout(self.attention(x, padding, rotary))
        x = x + self.dropout(self.convolution(x, frame_mask))
        x = torch.add(x, self.dropout(apply_to_real_frames(self.last_feed_forward, x, frame_mask)), alpha=0.5)
        return self.norm(x)


class EncoderBlocks(nn.ModuleList):
    """Runs the blocks in order. Because this list has a `forward`, the trainer can replay it as one CUDA graph."""

    def forward(self, x: Tensor, frame_mask: Tensor, padding: KeyPadding, rotary: Tensor, with_middle: bool) -> Tensor:
        """Returns the last block's output. `with_middle` appends the middle block's, along the batch dimension."""
        for depth, block in enumerate(self, 1):
            x = block(x, frame_mask, padding, rotary)
            if depth == len(self) // 2:
                middle_output = x
        return torch.cat([x, middle_output]) if with_middle else x


class ConformerEncoder(Encoder):
    """The built-in encoder: subsampling, and then the Conformer blocks."""

    def __init__(self, options: ConformerOptions) -> None:
        super().__init__(options)
        self.options = options
        self.subsampling = Subsampling(options)
        self.dropout = Dropout(options)
        self.blocks = EncoderBlocks(ConformerBlock(options) for _ in range(options.layers))

    def forward(self, features: Tensor, frames: Tensor, with_middle: bool = False) -> Tensor:
        """Returns (batch, output frames, width).

        With `with_middle`, it returns 2 * batch rows: the last block's output, and then the middle block's, for the
        intermediate CTC loss.
        """
        padded_frames = self.output_frames(features.shape[1], self.options)
        frame_mask = length_mask(self.output_frames(frames, self.options), padded_frames)
        x = self.dropout(self.subsampling(features, frame_mask).float())  # the residual stream stays fp32 in autocast
        head_size = self.options.width // self.options.heads
        dtype = autocast_type(x)
        rotary = rotary_table(x.shape[1], head_size, x.device).to(dtype)
        padding = KeyPadding.of(frame_mask, head_size, dtype)
        return self.blocks(x, frame_mask, padding, rotary, with_middle)
