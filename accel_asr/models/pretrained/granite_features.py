"""The input features of the Granite Speech models, computed with torch alone.

transformers' extractors for these models need torchaudio. The two here read and write the same settings. They have the
same class names too, because transformers saves that name, and finds its own class by it when it loads an export.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import FeatureExtractionMixin
from transformers.audio_utils import mel_filter_bank

from accel_asr.data.audio.audio_io import Wave

_STACKED_FRAMES = 2  # one input frame of the encoder joins this many mel frames
_MIN_POWER = 1e-10
_DEFAULT_RANGE = 8.0  # log-mel values are raised to at most this many powers of ten below their maximum


class _GraniteFeatures(FeatureExtractionMixin):
    """What both extractors share. Unlike transformers' own, they take one wave at a time."""

    model_input_names: ClassVar[list[str]] = ["input_features", "attention_mask"]
    filter_banks_per_frame: ClassVar[int]  # how many vectors over the mel bins lie side by side in one frame
    return_attention_mask = True
    # These are the defaults. The base class sets an attribute for each saved setting.
    sampling_rate = 16_000
    n_fft = 512
    win_length = 400
    hop_length = 160

    def __init__(self, mel_bins: int, **settings: Any) -> None:
        super().__init__(**settings)
        filters = mel_filter_bank(self.n_fft // 2 + 1, mel_bins, 0.0, self.sampling_rate // 2, self.sampling_rate)
        self.mel_filters = torch.from_numpy(filters).float()  # the base class does not save an attribute of this name

    def __call__(self, waves: Sequence[Wave], **unused_options: object) -> dict[str, Tensor]:
        """Returns a batch of one row: features of shape (1, frames, width), and their mask."""
        (wave,) = waves
        features = self._compute(torch.tensor(wave))
        return {"input_features": features[None], "attention_mask": torch.ones(1, len(features), dtype=torch.long)}

    def _compute(self, wave: Tensor) -> Tensor:
        raise NotImplementedError

    def _mel_power(self, wave: Tensor) -> Tensor:
        """Returns the mel spectrogram, of shape (frames, bins)."""
        window = torch.hann_window(self.win_length)
        spectrum = torch.stft(wave, self.n_fft, self.hop_length, self.win_length, window, return_complex=True)
        return spectrum.abs().square().T @ self.mel_filters


class GraniteSpeechFeatureExtractor(_GraniteFeatures):
    """For the audio LLMs, such as Granite Speech 4: pairs of log-mel frames."""

    filter_banks_per_frame = _STACKED_FRAMES

    def __init__(self, **settings: Any) -> None:
        super().__init__(settings.get("n_mels", 80), **settings)

    def _compute(self, wave: Tensor) -> Tensor:
        log_mel = _compress(self._mel_power(wave), _DEFAULT_RANGE)
        pairs = len(log_mel) // _STACKED_FRAMES  # an odd last frame is dropped
        return log_mel[: pairs * _STACKED_FRAMES].reshape(pairs, -1)


class GraniteSpeech5FeatureExtractor(_GraniteFeatures):
    """For the CTC model, Granite Speech 5: pairs of log-mel frames, each frame followed by its deltas."""

    filter_banks_per_frame = 2 * _STACKED_FRAMES
    delta_win_length = 3
    logmel_floor_db = _DEFAULT_RANGE

    def __init__(self, **settings: Any) -> None:
        super().__init__(settings.get("num_mel_bins", 80), **settings)

    def _compute(self, wave: Tensor) -> Tensor:
        mel_frames = len(wave) // self.hop_length
        mel_frames += -mel_frames % _STACKED_FRAMES  # an odd last frame gets a partner
        last_centre = (mel_frames - 1) * self.hop_length
        wave = F.pad(wave, (0, max(0, last_centre + 1 - len(wave))))
        log_mel = _compress(self._mel_power(wave)[:mel_frames], self.logmel_floor_db)
        with_deltas = torch.cat([log_mel, _deltas(log_mel, self.delta_win_length)], dim=1)
        return with_deltas.reshape(mel_frames // _STACKED_FRAMES, -1)


EXTRACTORS = {
    extractor.__name__: extractor for extractor in (GraniteSpeechFeatureExtractor, GraniteSpeech5FeatureExtractor)
}


def _compress(power: Tensor, value_range: float) -> Tensor:
    """Returns the logarithm of a mel spectrogram, floored and scaled as Whisper's is."""
    log_mel = power.clamp_min(_MIN_POWER).log10()
    return log_mel.maximum(log_mel.max() - value_range) / 4 + 1


def _deltas(features: Tensor, window_length: int) -> Tensor:
    """Returns the slope of each bin over a window around each frame. `features` is (frames, bins)."""
    reach = (window_length - 1) // 2
    offsets = torch.arange(-reach, reach + 1)
    neighbours = (torch.arange(len(features))[:, None] + offsets).clamp(0, len(features) - 1)  # the ends repeat
    return (features[neighbours] * offsets[:, None]).sum(1) / offsets.square().sum()
