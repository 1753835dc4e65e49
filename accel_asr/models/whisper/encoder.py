"""Whisper's audio side: padding waves, computing log-mel features on the device, and running the encoder.

The encoder window is the length that audio is padded to. transformers accepts only the full window, which is 30 s in
the published models. The code here also runs the encoder on a shorter, trimmed window, which trains much faster.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.models.components.attention import additive_mask, autocast_type
from accel_asr.models.components.features import length_mask
from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment

# Audio may exceed the full window by this much, so that rounding does not refuse a clip of exactly that length.
LENGTH_TOLERANCE_SECONDS = 1e-3

_PUBLISHED_WINDOW_SECONDS = 30.0
_STRIDE = 2  # feature frames per encoder frame
_MIN_WINDOW_FRAMES = 2  # this matters only if the audio and its margin together fit in one frame
_MIN_POWER = 1e-10  # keeps the logarithm of silence finite
_DYNAMIC_RANGE = 8.0  # in powers of ten. Features further below an utterance's loudest point are raised to that level.


class EncoderWindow:
    """Works out the length of the encoder window for some audio, and pads waves to it.

    Frames here are encoder frames, of 20 ms in the published models.
    """

    def __init__(self, config: Any, extractor: Any, margin_seconds: float) -> None:
        """`config` and `extractor` are transformers'. A trimmed window has `margin_seconds` of silence at its end."""
        self.sample_rate: int = extractor.sampling_rate
        self.samples_per_frame: int = _STRIDE * extractor.hop_length
        self.full_frames: int = config.max_source_positions
        self.full_samples = self.full_frames * self.samples_per_frame
        self.full_seconds = self.full_samples / self.sample_rate
        self.frame_seconds = self.full_seconds / self.full_frames
        self._margin_samples = margin_seconds * self.sample_rate

    def speech_frames(self, samples: int) -> int:
        """Returns how many frames a wave of that many samples covers."""
        frames = math.ceil(samples / self.samples_per_frame)
        return min(max(frames, 1), self.full_frames)

    def trimmed_frames(self, samples: int) -> int:
        """Returns the length of the trimmed window for a wave of that many samples."""
        frames = math.ceil((samples + self._margin_samples) / self.samples_per_frame)
        return min(max(frames, _MIN_WINDOW_FRAMES), self.full_frames)

    def pad(self, waves: Sequence[Wave], frames: int) -> dict[str, Tensor]:
        """Returns the "waves" padded with zeros to a window of that many frames, and each row's "speech_frames"."""
        width = frames * self.samples_per_frame
        padded = np.zeros((len(waves), width), np.float32)
        for row, wave in enumerate(waves):
            padded[row, : len(wave)] = wave[:width]  # resampling may leave a clip of exactly 30 s a few samples longer
        speech_frames = torch.tensor([self.speech_frames(len(wave)) for wave in waves])
        return {"waves": torch.from_numpy(padded), "speech_frames": speech_frames}


def check_published_window(utterance: Utterance, seconds: float) -> Problem | None:
    """Returns a problem for audio that is longer than the window of the published Whisper models.

    `init` uses this when the job's own model is unavailable, so that its real window is unknown.
    """
    if seconds > _PUBLISHED_WINDOW_SECONDS + LENGTH_TOLERANCE_SECONDS:
        return Problem(f"longer than the {_PUBLISHED_WINDOW_SECONDS:g} s that Whisper takes", f"{seconds:.2f} s")
    return None


class LogMel(nn.Module):
    """Computes the features of transformers' `WhisperFeatureExtractor` for a batch, with SpecAugment in training."""

    fft_window: Tensor
    mel_filters: Tensor

    def __init__(self, extractor: Any, augment: SpecAugmentSection) -> None:
        super().__init__()
        self.hop = extractor.hop_length
        self.augment = augment
        self.register_buffer("fft_window", torch.hann_window(extractor.n_fft), persistent=False)
        self.register_buffer("mel_filters", torch.tensor(extractor.mel_filters, dtype=torch.float32), persistent=False)

    def forward(self, waves: Tensor, speech_frames: Tensor) -> Tensor:
        """Maps the result of `EncoderWindow.pad` to features of shape (batch, mel bins, feature frames)."""
        with torch.autocast(waves.device.type, enabled=False):
            spectrum = torch.stft(waves, len(self.fft_window), self.hop, window=self.fft_window, return_complex=True)
            spectrum = spectrum[..., :-1]  # Whisper drops the last frame
            power = spectrum.real.square().add_(spectrum.imag.square())
            features = (power.mT @ self.mel_filters).clamp_min_(_MIN_POWER).log10_()
            floor = features.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE
            features = features.maximum(floor) / 4 + 1  # Whisper's own scaling, to about -1..1
        if self.training and self.augment.enabled:
            # The encoder reads the padding too, and it must still look like silence. So only the speech is masked.
            lengths = _STRIDE * speech_frames
            is_speech = length_mask(lengths, features.shape[1])[..., None]
            features = torch.where(is_speech, spec_augment(features, lengths, self.augment), features)
        return features.mT


def run_encoder(encoder: Any, features: Tensor, window_frames: Tensor | None = None) -> Tensor:
    """Runs transformers' `WhisperEncoder` on features of any length. Returns (batch, encoder frames, width).

    `window_frames`, of shape (batch,), gives each row a window of its own, in encoder frames. The rest of the row is
    masked, so its result is the same as if it were alone in the batch.
    """
    attention_mask = None
    if window_frames is None:
        hidden = F.gelu(encoder.conv1(features))
    else:
        is_in_window = length_mask(_STRIDE * window_frames, features.shape[2])[:, None]
        hidden = F.gelu(encoder.conv1(features * is_in_window))
        attention_mask = additive_mask(is_in_window[:, 0, ::_STRIDE].contiguous(), autocast_type(features))
    hidden = F.gelu(encoder.conv2(hidden)).mT
    hidden = hidden + encoder.embed_positions(torch.arange(hidden.shape[1], device=hidden.device))
    # `hidden` is transposed in memory, which would cost a copy in every layer normalisation. So it is made contiguous.
    # That must come after the dropout, whose mask is drawn in memory order. Earlier releases drew it on the transposed
    # layout, and their runs must get the same masks when they are resumed.
    hidden = F.dropout(hidden, encoder.dropout, encoder.training).contiguous()
    for layer in encoder.layers:
        if not is_layer_dropped(encoder):
            hidden = layer(hidden, attention_mask)
    return encoder.layer_norm(hidden)


def is_layer_dropped(stack: Any) -> bool:
    """Decides at random whether LayerDrop skips the next layer of `stack`, which is Whisper's encoder or decoder."""
    if not stack.training or not stack.layerdrop:
        return False
    return bool(torch.rand(()) < stack.layerdrop)
