"""Parakeet's encoder as sherpa-onnx runs it, on the features that the runtime computes for NeMo's models."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.audio_utils import hertz_to_mel

from accel_asr.errors import UserError
from accel_asr.models.components.features import FRAME_SAMPLES, HOP_SAMPLES, SAMPLE_RATE, length_mask
from accel_asr.models.deployment.onnx_graph import make_noise

INPUTS = {"audio_signal": (0, 2), "length": (0,)}  # (batch, mel bins, frames) features, and each row's frames

_MAX_HZ = SAMPLE_RATE / 2
_DEVIATION_GUARD = 1e-5  # as in transformers' feature extractor
_RUNTIME_SETTINGS = {
    "sampling_rate": SAMPLE_RATE,
    "hop_length": HOP_SAMPLES,
    "win_length": FRAME_SAMPLES,
    "n_fft": 512,
    "preemphasis": 0.97,
}


def require_runtime_features(extractor: Any) -> None:
    for name, value in _RUNTIME_SETTINGS.items():
        if getattr(extractor, name) != value:
            raise UserError(
                f"sherpa-onnx computes features with {name} = {value}, and this model has {getattr(extractor, name)}."
            )


def make_examples(bins: int) -> list[tuple[Tensor, Tensor]]:
    """Returns inputs for `Graph.examples`."""
    batches = [(163, 120), (9,), (250, 77, 131)]
    return [(make_noise(len(frames), bins, max(frames)), torch.tensor(frames)) for frames in batches]


def make_metadata(config: Any) -> dict[str, object]:
    return {
        "normalize_type": "per_feature",
        "subsampling_factor": config.encoder_config.subsampling_factor,
        "feat_dim": config.encoder_config.num_mel_bins,
    }


class Encoder(nn.Module):
    """Turns the runtime's features into those that the model was trained on, and encodes them."""

    bin_weights: Tensor

    def __init__(self, encoder: Any, runtime_max_hz: float = _MAX_HZ) -> None:
        """`runtime_max_hz` is where the runtime's last mel filter ends. `encoder` is changed in place."""
        super().__init__()
        self.encoder = encoder
        self.register_buffer("bin_weights", _interpolate_bins(encoder.config.num_mel_bins, runtime_max_hz))
        for layer in encoder.layers:
            layer.conv.pointwise_conv1 = _PointwiseAsLinear(layer.conv.pointwise_conv1)
            layer.conv.pointwise_conv2 = _PointwiseAsLinear(layer.conv.pointwise_conv2)
            layer.self_attn.register_forward_pre_hook(_let_padding_attend_to_itself, with_kwargs=True)

    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (batch, output frames, width) output, and each row's length in it."""
        # One more frame of padding keeps the convolutions from failing on empty audio.
        features = F.pad(features, (0, 1)).mT @ self.bin_weights
        mask = length_mask(frames, features.shape[1])
        # Interpolating has changed each bin's deviation, so they are normalised again.
        count = frames.clamp_min(2)[:, None, None]
        features = features * mask[..., None]
        centred = (features - features.sum(1, keepdim=True) / count) * mask[..., None]
        deviation = (centred.square().sum(1, keepdim=True) / (count - 1)).sqrt()
        output = self.encoder(input_features=centred / (deviation + _DEVIATION_GUARD), attention_mask=mask.long())
        return output.last_hidden_state, output.attention_mask.long().sum(1)


def _let_padding_attend_to_itself(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gives each padded frame one key to attend to. The other frames' results stay the same.

    transformers 5.17 masks every key of a padded frame with -inf. ONNX's softmax then gives NaN, which the next
    layers spread to all frames.
    """
    mask = kwargs["attention_mask"]  # (batch, 1, queries, keys)
    frames = torch.arange(mask.shape[-1], device=mask.device)
    return args, {**kwargs, "attention_mask": mask | (frames[:, None] == frames)}


def _interpolate_bins(bins: int, runtime_max_hz: float) -> Tensor:
    """Returns the (runtime's bins, our bins) weights that interpolate linearly between the centres of the filters."""
    stretch = float(hertz_to_mel(_MAX_HZ, "slaney") / hertz_to_mel(runtime_max_hz, "slaney"))
    indexes = torch.arange(bins)
    positions = ((indexes + 1) * stretch - 1).clamp_max(bins - 1)  # of our centres, counted in the runtime's bins
    return (1 - (indexes[:, None] - positions).abs()).clamp_min(0)


class _PointwiseAsLinear(nn.Module):
    """A convolution of length 1 as a matrix product, which the quantiser takes. These hold an eighth of the weights."""

    def __init__(self, convolution: nn.Conv1d) -> None:
        super().__init__()
        self.weight = nn.Parameter(convolution.weight[..., 0])
        self.bias = convolution.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.mT, self.weight, self.bias).mT
