"""The convolutions that lower the frame rate before the Conformer's blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.components.attention import autocast_type
from accel_asr.models.conformer.options import ConformerOptions
from accel_asr.models.conformer.packing import apply_to_real_frames

_KERNEL = 3
_STRIDE = 2
_MIN_FUSED_CHANNELS = 128  # fusing gained with 256 channels, and not with 96 or 32
_CHUNK_POSITIONS = 1024  # a chunk of this size stays in the cache


class Subsampling(nn.Module):
    """Lowers the frame rate by `options.subsampling`, with convolutions of stride 2, and projects to the width."""

    def __init__(self, options: ConformerOptions) -> None:
        super().__init__()
        # With this many zero frames at each end, the convolutions give exactly `Encoder.output_frames` frames.
        self.pad_frames = options.subsampling - 1
        channels = 1
        bins = options.mel_bins
        layers: list[nn.Module] = []
        halvings = options.subsampling.bit_length() - 1  # log2(subsampling)
        for _ in range(halvings):
            layers += [nn.Conv2d(channels, options.subsampling_channels, _KERNEL, _STRIDE), nn.ReLU()]
            channels = options.subsampling_channels
            bins = (bins - 1) // 2  # what a kernel of 3 and a stride of 2 leave, without padding
        self.convolutions = nn.Sequential(*layers)
        self.output = nn.Linear(channels * bins, options.width)
        self._gains_by_fusing = halvings == 2 and channels >= _MIN_FUSED_CHANNELS
        # torch's default initialisation shrinks the signal in each layer, until the blocks' biases outweigh it.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor, frame_mask: Tensor) -> Tensor:
        """Maps (batch, frames, mel_bins) to (batch, output frames, width). `frame_mask` marks the real outputs."""
        # Only the input is padded, and not each convolution's. After the first layer, the frames that follow a short
        # row are no longer zero. Padding there would put zeros after the longest row only, so an utterance's output
        # would depend on whether it is the longest of its batch.
        x = F.pad(features, (0, 0, self.pad_frames, self.pad_frames))
        is_fp32_on_a_cpu = x.device.type == "cpu" and autocast_type(x) == torch.float32
        if self._gains_by_fusing and self.training and is_fp32_on_a_cpu and not x.requires_grad:
            # One output position sees 7 x 7 features: 3 x 3 outputs of the first layer, each from 3 x 3 features.
            field = _KERNEL + _STRIDE * (_KERNEL - 1)
            fields = x.unfold(1, field, _STRIDE**2).unfold(2, field, _STRIDE**2)
            return apply_to_real_frames(self._project_fields, fields, frame_mask)
        x = x[..., None].permute(0, 3, 1, 2)  # (batch, 1, frames, bins), with the channels last in memory
        x = self.convolutions(x)
        x = x.permute(0, 2, 3, 1).flatten(2)  # (batch, output frames, bins * channels)
        return self.output(x)

    def _project_fields(self, fields: Tensor) -> Tensor:
        """Maps (..., bins, 7, 7) features to (..., width), with both convolutions as matrix products.

        On a CPU, torch's backward pass for a strided convolution runs at about half the speed of a matrix product.
        The first layer's output is also the largest activation of the whole model, and this never stores it.
        """
        first: Any = self.convolutions[0]
        second: Any = self.convolutions[2]
        patches = fields.unfold(-2, _KERNEL, _STRIDE).unfold(-2, _KERNEL, _STRIDE).reshape(-1, _KERNEL**2, _KERNEL**2)
        # A column of ones lets the first layer's bias be one more row of its weight.
        patches = F.pad(patches, (0, 1), value=1.0)
        first_weight = torch.cat([first.weight.flatten(1).T, first.bias[None]])
        second_weight = second.weight.permute(0, 2, 3, 1).flatten(1)
        convolved = _TwoConvolutions.apply(patches, first_weight, second_weight, second.bias)
        return self.output(convolved.view(*fields.shape[:-3], -1))


class _TwoConvolutions(torch.autograd.Function):
    """Works through the output positions in chunks, and computes the cheap first layer again in the backward pass.

    `patches` is (positions, 9, 10), `first_weight` is (10, channels), and `second_weight` is (channels, 9 * channels).
    """

    @staticmethod
    def forward(ctx: Any, patches: Tensor, first_weight: Tensor, second_weight: Tensor, second_bias: Tensor) -> Tensor:
        output = patches.new_empty(len(patches), len(second_weight))
        for chunk, output_chunk in zip(patches.split(_CHUNK_POSITIONS), output.split(_CHUNK_POSITIONS), strict=True):
            hidden = (chunk @ first_weight).relu_().flatten(1)
            torch.addmm(second_bias, hidden, second_weight.T, out=output_chunk).relu_()
        ctx.save_for_backward(patches, first_weight, second_weight, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        patches, first_weight, second_weight, output = ctx.saved_tensors
        first_gradient = torch.zeros_like(first_weight)
        second_gradient = second_weight.new_zeros(second_weight.T.shape)  # the product is faster this way round
        gradient = _through_relu(gradient, output)
        for chunk, gradient_chunk in zip(
            patches.split(_CHUNK_POSITIONS), gradient.split(_CHUNK_POSITIONS), strict=True
        ):
            hidden = (chunk @ first_weight).relu_().flatten(1)
            second_gradient.addmm_(hidden.T, gradient_chunk)
            hidden_gradient = _through_relu(gradient_chunk @ second_weight, hidden)
            first_gradient.addmm_(chunk.flatten(0, 1).T, hidden_gradient.view(-1, first_weight.shape[1]))
        return None, first_gradient, second_gradient.T, gradient.sum(0)


def _through_relu(gradient: Tensor, relu_output: Tensor) -> Tensor:
    """Returns the gradient of a ReLU's input."""
    return torch.ops.aten.threshold_backward(gradient, relu_output, 0)
