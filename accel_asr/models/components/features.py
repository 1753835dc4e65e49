"""Kaldi's log-mel filter-bank features, computed for a whole batch on the model's device, and their normalisation."""

import json
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.utils.seeding import Stream, generator

logger = logging.getLogger(__name__)

SAMPLE_RATE = 16_000
FRAME_SAMPLES = 400  # 25 ms
HOP_SAMPLES = 160  # 10 ms
PCM_SCALE = 32768  # Kaldi works on 16-bit sample values, and our waves lie between -1 and 1

_PREEMPHASIS = 0.97  # Kaldi's default
_MIN_MEL_HZ = 20.0  # Kaldi's default
_POVEY_POWER = 0.85  # Povey's window is Hann's to this power
_MIN_DEVIATION = 1.0
_MAX_STATISTICS_UTTERANCES = 1000


@dataclass(frozen=True)
class FeatureSettings:
    """How a Conformer's log-mel features are computed. Checkpoints store them as JSON."""

    fft_window: Literal["hamming", "povey"]
    max_hz: float  # where the last mel filter ends
    first_sample: int  # where the first frame starts
    # Without a floor, digital silence and the empty upper bins of telephone speech would be extreme outliers that
    # dominate the mean and the deviation.
    min_log_energy: float
    # Whether `model.pad_seconds` adds whole frames of silence. Otherwise a frame can hold both silence and audio.
    pads_whole_frames: bool

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "FeatureSettings":
        return cls(**json.loads(data))


# What sherpa-onnx computes by default. Its frames start at -120, 40, 200 and so on, and ours leave out its first and
# its last, which reach beyond the audio. Its floor is fp32's epsilon, for waves between -1 and 1.
SHERPA_FEATURES = FeatureSettings("povey", 7600.0, 40, math.log(torch.finfo(torch.float32).eps * PCM_SCALE**2), True)
# The features of a checkpoint that stores no settings. The floor is about the energy of 16-bit rounding noise.
HAMMING_FEATURES = FeatureSettings("hamming", 8000.0, 0, 0.0, False)


def frame_count(samples: int) -> int:
    """Returns how many whole 25 ms frames, 10 ms apart, fit into that many samples at 16 kHz."""
    return max(0, (samples - FRAME_SAMPLES) // HOP_SAMPLES + 1)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Returns a (batch, size) mask in which the first `lengths[row]` positions of each row are true."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def _hertz_to_mel(hertz: Tensor) -> Tensor:
    return 1127 * torch.log1p(hertz / 700)


def _make_mel_filters(bins: int, sample_rate: int, fft_size: int, max_hz: float) -> Tensor:
    """Returns triangular filters that are evenly spaced on the mel scale, as (fft_size / 2 + 1, bins) weights."""
    low, high = _hertz_to_mel(torch.tensor([_MIN_MEL_HZ, max_hz], dtype=torch.float64)).tolist()
    # The two outer points are not centres: they are where the first and the last triangle fall to zero.
    centres = torch.linspace(low, high, bins + 2, dtype=torch.float64)[1:-1]
    spacing = (high - low) / (bins + 1)
    fft_mels = _hertz_to_mel(torch.fft.rfftfreq(fft_size, 1 / sample_rate, dtype=torch.float64))
    distances = (fft_mels[:, None] - centres).abs()
    return (1 - distances / spacing).clamp_min(0).float()


class FilterBank(nn.Module):
    """Computes Kaldi's log-mel energies, without dither. `fft_window` defaults to a Hamming window of 25 ms."""

    fft_window: Tensor
    mel_filters: Tensor

    def __init__(
        self,
        bins: int,
        sample_rate: int = SAMPLE_RATE,
        fft_window: Tensor | None = None,
        hop_samples: int = HOP_SAMPLES,
        max_hz: float | None = None,
    ) -> None:
        super().__init__()
        if fft_window is None:
            fft_window = torch.hamming_window(FRAME_SAMPLES, periodic=False)
        self.frame_samples = len(fft_window)
        self.hop_samples = hop_samples
        self.fft_size = 1 << (self.frame_samples - 1).bit_length()  # rounded up to a power of two
        # Scaling the window has the same effect as scaling every wave to 16-bit values.
        self.register_buffer("fft_window", fft_window * PCM_SCALE, persistent=False)
        mel_filters = _make_mel_filters(bins, sample_rate, self.fft_size, max_hz or sample_rate / 2)
        self.register_buffer("mel_filters", mel_filters, persistent=False)

    def forward(self, waves: Tensor) -> Tensor:
        """Returns (batch, frames, bins) features in fp32 for (batch, samples) waves.

        Each frame depends only on its own samples, so padding a wave does not change its frames.
        """
        with torch.autocast(waves.device.type, enabled=False):
            frames = waves.unfold(-1, self.frame_samples, self.hop_samples)
            frames = frames - frames.mean(-1, keepdim=True)
            # Pre-emphasis. As in Kaldi, a frame's first sample counts as its own predecessor.
            previous_samples = torch.cat([frames[..., :1], frames[..., :-1]], -1)
            frames.sub_(previous_samples, alpha=_PREEMPHASIS).mul_(self.fft_window)
            spectrum = torch.fft.rfft(frames, self.fft_size)
            power = spectrum.real.square().add_(spectrum.imag.square())
            return (power @ self.mel_filters).clamp_min_(torch.finfo(torch.float32).eps).log_()


class LogMel(nn.Module):
    """Computes a Conformer's log-mel energies, before they are normalised."""

    def __init__(self, bins: int, settings: FeatureSettings) -> None:
        super().__init__()
        self.settings = settings
        fft_window = None
        if settings.fft_window == "povey":
            fft_window = torch.hann_window(FRAME_SAMPLES, periodic=False) ** _POVEY_POWER
        self.bank = FilterBank(bins, fft_window=fft_window, max_hz=settings.max_hz)

    def forward(self, waves: Tensor) -> Tensor:
        """Returns (batch, frames, bins) features for (batch, samples) waves. `frame_count` counts their frames."""
        if first_sample := self.settings.first_sample:
            waves = F.pad(waves[..., first_sample:], (0, first_sample))
        return self.bank(waves).clamp_min_(self.settings.min_log_energy)


def load_sample_waves(corpus: Corpus, seed: int, sample_rate: int) -> Iterator[audio_io.Wave]:
    """Yields the audio of a random sample of the corpus, which is large enough to measure feature statistics."""
    rows = generator(seed, Stream.FIT).permutation(len(corpus))[:_MAX_STATISTICS_UTTERANCES]
    for row in rows.tolist():
        try:
            yield audio_io.load(corpus.utterances[row], sample_rate)
        except audio_io.AudioError as error:  # training reports this file to the user when it reaches it
            logger.debug("Feature statistics leave out unreadable audio: %s", error)


def measure_mean_and_deviation(utterance_features: Iterable[Tensor], width: int) -> tuple[Tensor, Tensor]:
    """Returns the mean and the standard deviation of each feature, over (frames, width) tensors.

    An utterance with a value that is not finite is left out. A deviation is at least 1, so that normalising never
    amplifies a feature that is nearly constant.
    """
    sums = torch.zeros(width, dtype=torch.float64)
    square_sums = torch.zeros(width, dtype=torch.float64)
    frames = 0
    for features in utterance_features:
        features = features.double()
        if features.isfinite().all():
            sums += features.sum(0)
            square_sums += features.square().sum(0)
            frames += len(features)
    mean = sums / max(frames, 1)
    variance = square_sums / max(frames, 1) - mean.square()
    return mean, variance.clamp_min(_MIN_DEVIATION**2).sqrt()


@dataclass(frozen=True)
class Statistics:
    """The mean and the standard deviation of each mel bin in the training data. Checkpoints store them as JSON."""

    mean: list[float]
    deviation: list[float]

    @classmethod
    def measure(cls, waves: Iterable[audio_io.Wave], bins: int, settings: FeatureSettings) -> "Statistics":
        """Returns the statistics of 16 kHz waves."""
        usable_waves = (torch.from_numpy(wave) for wave in waves if len(wave) >= FRAME_SAMPLES)
        mean, deviation = measure_mean_and_deviation(map(LogMel(bins, settings), usable_waves), bins)
        # Rounding hides the last bits, which depend on how many threads computed the sums.
        return cls(mean.round(decimals=2).tolist(), deviation.round(decimals=2).tolist())

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Statistics":
        return cls(**json.loads(data))


class Features(nn.Module):
    """Computes normalised log-mel features.

    It subtracts the corpus's mean or, with `utterance_mean`, each utterance's own. It always divides by the corpus's
    standard deviation.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, statistics: Statistics, settings: FeatureSettings, utterance_mean: bool, pad_samples: int
    ) -> None:
        """`pad_samples` is the length of the silence that has been added at each end of every wave."""
        super().__init__()
        self.log_mel = LogMel(len(statistics.mean), settings)
        self.utterance_mean = utterance_mean
        self.silent_frames = pad_samples // HOP_SAMPLES if settings.pads_whole_frames else 0
        self.register_buffer("mean", torch.tensor(statistics.mean), persistent=False)
        self.register_buffer("deviation", torch.tensor(statistics.deviation), persistent=False)

    def forward(self, waves: Tensor, frames: Tensor) -> Tensor:
        """Returns (batch, frames, bins) features that are zero in the padding. `frames` has each row's length."""
        return self.normalize(self.log_mel(waves), frames)

    def normalize(self, features: Tensor, frames: Tensor) -> Tensor:
        """Does the part of `forward` that follows `LogMel`, which is the part that sherpa-onnx leaves to the model."""
        if self.silent_frames:
            positions = torch.arange(features.shape[1], device=features.device)
            is_silent = (positions < self.silent_frames) | (positions >= frames[:, None] - self.silent_frames)
            features = features.masked_fill(is_silent[..., None], self.log_mel.settings.min_log_energy)
        frame_mask = length_mask(frames, features.shape[1])[..., None]
        mean = self.mean
        if self.utterance_mean:
            mean = (features * frame_mask).sum(1, keepdim=True) / frames[:, None, None]
        return (features - mean) / self.deviation * frame_mask
