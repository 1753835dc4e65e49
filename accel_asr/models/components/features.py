"""Kaldi's log-mel filter bank, batched on the device, and its normalisation."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.utils.seeding import Stream, generator

SAMPLE_RATE = 16_000
WINDOW = 400  # 25 ms
HOP = 160  # 10 ms

_STATISTICS_UTTERANCES = 1000
_PREEMPHASIS = 0.97
_LOWEST_HZ = 20.0
# About the noise of 16-bit rounding. Without a floor, digital silence and the empty upper half of telephone
# speech would be far outliers that decide the statistics.
_LOG_ENERGY_FLOOR = 0.0
_LEAST_DEVIATION = 1.0


def frame_count(samples: int) -> int:
    return max(0, (samples - WINDOW) // HOP + 1)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(batch, size), true inside each length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def _mel_weights(bins: int, rate: int, fft: int) -> Tensor:
    def mel(hertz: Tensor) -> Tensor:
        return 1127 * torch.log1p(hertz / 700)

    low, high = mel(torch.tensor([_LOWEST_HZ, rate / 2], dtype=torch.float64)).tolist()
    centres = torch.linspace(low, high, bins + 2, dtype=torch.float64)[1:-1]
    positions = mel(torch.fft.rfftfreq(fft, 1 / rate, dtype=torch.float64))
    return (1 - (positions[:, None] - centres).abs() / ((high - low) / (bins + 1))).clamp_min(0).float()


class FilterBank(nn.Module):
    window: Tensor
    mel: Tensor

    def __init__(self, bins: int, rate: int = SAMPLE_RATE, window: Tensor | None = None, hop: int = HOP) -> None:
        super().__init__()
        window = torch.hamming_window(WINDOW, periodic=False) if window is None else window
        self.size, self.hop, self.fft = len(window), hop, 1 << (len(window) - 1).bit_length()
        self.register_buffer("window", window * 32768, persistent=False)
        self.register_buffer("mel", _mel_weights(bins, rate, self.fft), persistent=False)

    def forward(self, waves: Tensor) -> Tensor:
        """(batch, samples) to (batch, frames, bins). A frame sees only its own samples, so padding changes none."""
        with torch.autocast(waves.device.type, enabled=False):
            frames = waves.unfold(-1, self.size, self.hop)
            frames = frames - frames.mean(-1, keepdim=True)
            previous = torch.cat([frames[..., :1], frames[..., :-1]], -1)
            spectrum = torch.fft.rfft(frames.sub_(previous, alpha=_PREEMPHASIS).mul_(self.window), self.fft)
            power = spectrum.real.square().add_(spectrum.imag.square())
            return (power @ self.mel).clamp_min_(torch.finfo(torch.float32).eps).log_()


def some_waves(corpus: Corpus, seed: int, rate: int) -> Iterator[audio_io.Wave]:
    """Enough of a corpus to take its statistics."""
    for row in generator(seed, Stream.FIT).permutation(len(corpus))[:_STATISTICS_UTTERANCES].tolist():
        with contextlib.suppress(audio_io.AudioError):  # training names such a file when it reaches it
            yield audio_io.load(corpus.utterances[row], rate)


@dataclass(frozen=True)
class Statistics:
    mean: list[float]
    deviation: list[float]

    @classmethod
    def measure(cls, waves: Iterable[audio_io.Wave], bins: int) -> "Statistics":
        bank, count = FilterBank(bins), 0
        total, squares = torch.zeros(2, bins, dtype=torch.float64)
        for wave in waves:
            if len(wave) >= WINDOW:
                features = bank(torch.from_numpy(wave)).clamp_min(_LOG_ENERGY_FLOOR).double()
                if features.isfinite().all():
                    total, squares, count = (
                        total + features.sum(0),
                        squares + features.square().sum(0),
                        count + len(features),
                    )
        mean = total / max(count, 1)
        deviation = (squares / max(count, 1) - mean.square()).clamp_min(_LEAST_DEVIATION**2).sqrt()
        # Rounded, so that the number of threads that summed them does not show.
        return cls(mean.round(decimals=2).tolist(), deviation.round(decimals=2).tolist())

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Statistics":
        return cls(**json.loads(data))


class Features(nn.Module):
    """Normalised log-mel features, zero beyond each utterance's end."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, statistics: Statistics, utterance_mean: bool) -> None:
        super().__init__()
        self.bank, self.utterance_mean = FilterBank(len(statistics.mean)), utterance_mean
        self.register_buffer("mean", torch.tensor(statistics.mean), persistent=False)
        self.register_buffer("deviation", torch.tensor(statistics.deviation), persistent=False)

    def forward(self, waves: Tensor, frames: Tensor) -> Tensor:
        features = self.bank(waves).clamp_min_(_LOG_ENERGY_FLOOR)
        inside = length_mask(frames, features.shape[1])[..., None]
        mean = (features * inside).sum(1, keepdim=True) / frames[:, None, None] if self.utterance_mean else self.mean
        return (features - mean) / self.deviation * inside
