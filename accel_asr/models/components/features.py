"""Kaldi's log-mel filter-bank features, computed for a whole batch on the model's device, and their normalisation."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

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
# This floor is about the energy of 16-bit rounding noise. Without it, digital silence and the empty upper bins of
# telephone speech would be extreme outliers that dominate the mean and the deviation.
_MIN_LOG_ENERGY = 0.0
_MIN_DEVIATION = 1.0
_MAX_STATISTICS_UTTERANCES = 1000


def frame_count(samples: int) -> int:
    """Returns how many whole 25 ms frames, 10 ms apart, fit into that many samples at 16 kHz."""
    return max(0, (samples - FRAME_SAMPLES) // HOP_SAMPLES + 1)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Returns a (batch, size) mask in which the first `lengths[row]` positions of each row are true."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def _hertz_to_mel(hertz: Tensor) -> Tensor:
    return 1127 * torch.log1p(hertz / 700)


def _make_mel_filters(bins: int, sample_rate: int, fft_size: int) -> Tensor:
    """Returns triangular filters that are evenly spaced on the mel scale, as (fft_size / 2 + 1, bins) weights."""
    low, high = _hertz_to_mel(torch.tensor([_MIN_MEL_HZ, sample_rate / 2], dtype=torch.float64)).tolist()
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
    ) -> None:
        super().__init__()
        if fft_window is None:
            fft_window = torch.hamming_window(FRAME_SAMPLES, periodic=False)
        self.frame_samples = len(fft_window)
        self.hop_samples = hop_samples
        self.fft_size = 1 << (self.frame_samples - 1).bit_length()  # rounded up to a power of two
        # Scaling the window has the same effect as scaling every wave to 16-bit values.
        self.register_buffer("fft_window", fft_window * PCM_SCALE, persistent=False)
        self.register_buffer("mel_filters", _make_mel_filters(bins, sample_rate, self.fft_size), persistent=False)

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
    def measure(cls, waves: Iterable[audio_io.Wave], bins: int) -> "Statistics":
        """Returns the statistics of 16 kHz waves."""
        bank = FilterBank(bins)
        usable_waves = (torch.from_numpy(wave) for wave in waves if len(wave) >= FRAME_SAMPLES)
        features = (bank(wave).clamp_min(_MIN_LOG_ENERGY) for wave in usable_waves)
        mean, deviation = measure_mean_and_deviation(features, bins)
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

    def __init__(self, statistics: Statistics, utterance_mean: bool) -> None:
        super().__init__()
        self.bank = FilterBank(len(statistics.mean))
        self.utterance_mean = utterance_mean
        self.register_buffer("mean", torch.tensor(statistics.mean), persistent=False)
        self.register_buffer("deviation", torch.tensor(statistics.deviation), persistent=False)

    def forward(self, waves: Tensor, frames: Tensor) -> Tensor:
        """Returns (batch, frames, bins) features that are zero in the padding. `frames` has each row's length."""
        features = self.bank(waves).clamp_min_(_MIN_LOG_ENERGY)
        frame_mask = length_mask(frames, features.shape[1])[..., None]
        mean = self.mean
        if self.utterance_mean:
            mean = (features * frame_mask).sum(1, keepdim=True) / frames[:, None, None]
        return (features - mean) / self.deviation * frame_mask
