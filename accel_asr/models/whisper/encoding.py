"""Whisper's features, batched on the device, and its encoder on a window of any length."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.models.components.attention import additive_mask, autocast_type
from accel_asr.models.components.features import length_mask
from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment

_PUBLISHED_WINDOW_SECONDS = 30.0
_DECADES = 8.0  # the features' range below an utterance's loudest point
STRIDE = 2  # feature frames per encoder frame


class Windows:
    """How long a window is, in encoder frames."""

    def __init__(self, config: Any, extractor: Any, margin_seconds: float) -> None:
        self.frame_samples = STRIDE * extractor.hop_length
        self.full = config.max_source_positions
        self.full_seconds = self.full * self.frame_samples / extractor.sampling_rate
        self._margin = margin_seconds * extractor.sampling_rate

    def speech(self, samples: int) -> int:
        return min(max(math.ceil(samples / self.frame_samples), 1), self.full)

    def trimmed(self, samples: int) -> int:
        return min(max(math.ceil((samples + self._margin) / self.frame_samples), 2), self.full)

    def pad(self, waves: Sequence[Wave], frames: int) -> dict[str, Tensor]:
        # Resampling may leave a clip of exactly 30 s a few samples longer.
        samples = np.zeros((len(waves), frames * self.frame_samples), np.float32)
        for row, wave in enumerate(waves):
            samples[row, : len(wave)] = wave[: samples.shape[1]]
        speech = torch.tensor([self.speech(len(wave)) for wave in waves])
        return {"waves": torch.from_numpy(samples), "speech": speech}


class LogMel(nn.Module):
    window: Tensor
    mel: Tensor

    def __init__(self, extractor: Any, augment: SpecAugmentSection) -> None:
        super().__init__()
        self.hop, self.augment = extractor.hop_length, augment
        self.register_buffer("window", torch.hann_window(extractor.n_fft), persistent=False)
        self.register_buffer("mel", torch.tensor(extractor.mel_filters, dtype=torch.float32), persistent=False)

    def forward(self, waves: Tensor, speech: Tensor) -> Tensor:
        """(batch, bins, frames). `speech` is each row's length in encoder frames."""
        with torch.autocast(waves.device.type, enabled=False):
            spectrum = torch.stft(waves, len(self.window), self.hop, window=self.window, return_complex=True)[..., :-1]
            power = spectrum.real.square().add_(spectrum.imag.square())
            features = (power.mT @ self.mel).clamp_min_(1e-10).log10_()
            features = features.maximum(features.amax((1, 2), keepdim=True) - _DECADES) / 4 + 1
        if self.training and self.augment.enabled:
            frames = STRIDE * speech
            inside = length_mask(frames, features.shape[1])[..., None]
            features = torch.where(inside, spec_augment(features, frames, self.augment), features)
        return features.mT


def encode(encoder: Any, features: Tensor, windows: Tensor | None = None) -> Tensor:
    """transformers insists on 30 s. With `windows`, each row sees only that many frames, as if it were alone."""
    mask = None
    if windows is None:
        x = F.gelu(encoder.conv1(features))
    else:
        inside = length_mask(STRIDE * windows, features.shape[2])[:, None]
        x = F.gelu(encoder.conv1(features * inside))
        mask = additive_mask(inside[:, 0, ::STRIDE].contiguous(), autocast_type(features))
    x = F.gelu(encoder.conv2(x)).mT
    x = x + encoder.embed_positions(torch.arange(x.shape[1], device=x.device))
    # A dropout mask is drawn in memory order, so stored runs need the transposed layout up to here.
    # After that, every sum would inherit the layout, and every layer normalisation would copy it.
    x = F.dropout(x, encoder.dropout, encoder.training).contiguous()
    for layer in encoder.layers:
        if not (encoder.training and encoder.layerdrop and torch.rand(()) < encoder.layerdrop):
            x = layer(x, mask)
    return encoder.layer_norm(x)


def check_published_window(utterance: Utterance, seconds: float) -> Problem | None:
    """Returns a problem for audio that is longer than the window of the published Whisper models.

    It serves where the job's own model is unavailable, so that its real window is unknown.
    """
    if seconds > _PUBLISHED_WINDOW_SECONDS + 1e-3:
        return Problem(f"longer than the {_PUBLISHED_WINDOW_SECONDS:g} s that Whisper takes", f"{seconds:.2f} s")
    return None
