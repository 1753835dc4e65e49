"""Applies rooms, noise and telephone lines to a padded batch of waves, in the order in which a call meets them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# In each impulse response, the direct sound arrives after this many samples. That delay is taken out again.
DIRECT_SOUND_SAMPLE = 40

_LINE_RATE = 8000
_LINE_BAND_HZ = (300, 3400)  # the band of a telephone channel (ITU-T G.712)
_BAND_EDGE_HZ = 200  # the response falls to zero over this width, since a sharp edge would ring
_LINE_GUARD_SAMPLES = 1024  # keeps the filter's tails from wrapping around the FFT
_MU = 255  # G.711's mu-law, which has 127 steps on each side of zero
_MU_STEPS = 127
_TINY_ENERGY = 1e-20


class Effects(NamedTuple):
    """What is to be done to the rows of one micro-batch. Each `*_rows` lists the rows that get that effect."""

    sample_rate: int
    samples: int  # the length of the longest row
    lengths: Tensor  # (batch,)
    room_rows: Tensor
    impulses: Tensor  # (room rows, impulse length)
    noise_rows: Tensor
    noises: Tensor  # (noise rows, samples), each at the level that suits a wave whose energy is 1
    telephone_rows: Tensor

    def apply_in_place(self, waves: Tensor) -> None:
        """Changes (batch, at least `samples`) waves. Their padding, and any further rows, stay as they are."""
        waves = waves[:, : self.samples]
        if len(self.room_rows):
            dry = waves[self.room_rows]
            wet = self._mask(_convolve(dry, self.impulses), self.room_rows)
            self._store(waves, self.room_rows, wet * _amplitude(dry) / _amplitude(wet))
        if len(self.noise_rows):
            clean = waves[self.noise_rows]
            self._store(waves, self.noise_rows, clean + self.noises[:, : waves.shape[1]] * _amplitude(clean))
        if len(self.telephone_rows):
            received = _pass_through_line(waves[self.telephone_rows], self.sample_rate)
            self._store(waves, self.telephone_rows, self._mask(received, self.telephone_rows))

    def apply_on_one_thread(self, waves: Tensor) -> None:
        """Is `apply_in_place` with the bits that a loader worker gives. An FFT on several threads rounds otherwise."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            self.apply_in_place(waves)
        finally:
            torch.set_num_threads(threads)

    def _mask(self, waves: Tensor, rows: Tensor) -> Tensor:
        """Silences whatever has spread into the padding."""
        return waves * (torch.arange(waves.shape[1], device=waves.device) < self.lengths[rows, None])

    @staticmethod
    def _store(waves: Tensor, rows: Tensor, changed: Tensor) -> None:
        """Writes the rows back. One that would clip is turned down."""
        waves.index_copy_(0, rows, changed / changed.abs().amax(1, keepdim=True).clamp_min(1))


def _amplitude(waves: Tensor) -> Tensor:
    """Returns the square root of each row's energy. It is never zero."""
    return waves.square().sum(1, keepdim=True).clamp_min(_TINY_ENERGY).sqrt()


def _fft_size(samples: int) -> int:
    """Returns the next power of two, or three quarters of it if that is enough."""
    size = 1 << (samples - 1).bit_length()
    return size * 3 // 4 if samples <= size * 3 // 4 else size


def _convolve(waves: Tensor, impulses: Tensor) -> Tensor:
    samples = waves.shape[1]
    size = _fft_size(samples + impulses.shape[1])
    convolved = torch.fft.irfft(torch.fft.rfft(waves, size) * torch.fft.rfft(impulses, size), size)
    return convolved[:, DIRECT_SOUND_SAMPLE : DIRECT_SOUND_SAMPLE + samples]


def _pass_through_line(waves: Tensor, sample_rate: int) -> Tensor:
    """Keeps the telephone band, resamples to 8 kHz, quantises to 8-bit mu-law, and resamples back."""
    samples = waves.shape[1]
    size = _fft_size(samples + _LINE_GUARD_SAMPLES)
    line_size = min(size, round(size * _LINE_RATE / sample_rate))
    hertz = torch.arange(line_size // 2 + 1, device=waves.device) * (sample_rate / size)
    low, high = _LINE_BAND_HZ
    response = (1 - torch.maximum(low - hertz, hertz - high) / _BAND_EDGE_HZ).clamp(0, 1)
    # Cutting a spectrum short resamples. With this `norm`, the level does not depend on the size of the transform.
    spectrum = torch.fft.rfft(waves, size, norm="forward")[:, : len(hertz)] * response
    on_line = _quantize(torch.fft.irfft(spectrum, line_size, norm="forward"))
    return torch.fft.irfft(torch.fft.rfft(on_line, norm="forward"), size, norm="forward")[:, :samples]


def _quantize(waves: Tensor) -> Tensor:
    """Rounds each sample to the nearest level of mu-law. The levels are spaced evenly on a logarithmic scale."""
    step = math.log1p(_MU) / _MU_STEPS
    levels = (waves.abs().clamp_max_(1).mul_(_MU).log1p_() / step).round_()
    return (levels.mul_(step).expm1_() / _MU).copysign_(waves)
