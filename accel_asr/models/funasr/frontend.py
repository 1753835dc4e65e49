"""Computes the same features as WavFrontend, FunASR's feature extractor, for a whole batch on the model's device.

There are three stages: Kaldi's log-mel filter bank, frame stacking, and normalisation by the statistics in `am.mvn`.
Stacking, which FunASR calls low frame rate (LFR), joins `lfr_m` neighbouring frames into one *stack*, and does so at
every `lfr_n`-th frame. The stacks are the encoder's input.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from pydantic import BaseModel, NonNegativeFloat, PositiveInt, ValidationError
from torch import Tensor, nn

from accel_asr.data.audio.audio_io import Wave
from accel_asr.errors import UserError
from accel_asr.models.components.features import PCM_SCALE, FilterBank, length_mask, measure_mean_and_deviation
from accel_asr.models.funasr.cmvn import Cmvn, format_cmvn, parse_cmvn
from accel_asr.models.funasr.config import Config

_POVEY_EXPONENT = 0.85  # Kaldi's "povey" window is a Hann window raised to this power


class FrontendSettings(BaseModel):
    """A config's `frontend_conf`, with FunASR's names and defaults."""

    fs: PositiveInt = 16_000  # the sample rate
    window: Literal["hamming", "hanning", "povey"] = "hamming"
    n_mels: PositiveInt = 80
    frame_length: PositiveInt = 25  # in milliseconds
    frame_shift: PositiveInt = 10  # in milliseconds
    lfr_m: PositiveInt = 1  # frames in a stack
    lfr_n: PositiveInt = 1  # frames from one stack to the next
    dither: NonNegativeFloat = 1.0  # the deviation of added noise, in 16-bit sample values
    snip_edges: Literal[True] = True  # only frames that lie wholly inside the audio are computed
    upsacle_samples: bool = True  # whether samples are scaled to 16-bit values; the misspelling is FunASR's

    @classmethod
    def from_config(cls, config: Config, place: str) -> "FrontendSettings":
        """Returns the config's settings. `place` names the config in an error message."""
        if config.get("frontend") not in ("WavFrontend", "wav_frontend"):
            raise UserError(f'{place}: the frontend is "{config.get("frontend")}", and only WavFrontend is supported.')
        try:
            return cls.model_validate(config.get("frontend_conf") or {})
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(["frontend_conf", *map(str, first_error["loc"])])
            raise UserError(f"{place}: {key} {first_error['msg'].removeprefix('Input ')}.") from None

    @property
    def stack_width(self) -> int:
        return self.n_mels * self.lfr_m

    @property
    def frame_samples(self) -> int:
        return self.fs * self.frame_length // 1000

    @property
    def hop_samples(self) -> int:
        return self.fs * self.frame_shift // 1000

    def count_frames(self, samples: int) -> int:
        return max(0, (samples - self.frame_samples) // self.hop_samples + 1)

    def count_stacks(self, samples: int) -> int:
        return math.ceil(self.count_frames(samples) / self.lfr_n)

    def min_samples(self, stacks: int) -> int:
        """Returns the fewest samples that give that many stacks."""
        return self.frame_samples + (stacks - 1) * self.lfr_n * self.hop_samples


def _make_fft_window(settings: FrontendSettings) -> Tensor:
    if settings.window == "hamming":
        return torch.hamming_window(settings.frame_samples, periodic=False)
    hann = torch.hann_window(settings.frame_samples, periodic=False)
    return hann**_POVEY_EXPONENT if settings.window == "povey" else hann


class Frontend(nn.Module):
    """Turns waves into normalised stacks. `cmvn_file` is the content of `am.mvn`, or None for no normalisation."""

    shift: Tensor
    scale: Tensor
    fixed_noise: Tensor

    def __init__(self, settings: FrontendSettings, cmvn_file: bytes | None) -> None:
        super().__init__()
        self.settings = settings
        self.bank = FilterBank(settings.n_mels, settings.fs, _make_fft_window(settings), settings.hop_samples)
        width = settings.stack_width
        cmvn = parse_cmvn(cmvn_file.decode()) if cmvn_file else Cmvn(shift=[0.0] * width, scale=[1.0] * width)
        if len(cmvn.shift) < width:
            raise UserError(f"am.mvn has {len(cmvn.shift)} means, but frontend_conf makes {width} features a frame.")
        # As in FunASR, any further numbers in the file are ignored.
        self.register_buffer("shift", torch.tensor(cmvn.shift[:width]), persistent=False)
        self.register_buffer("scale", torch.tensor(cmvn.scale[:width]), persistent=False)
        # About a second of noise, which `_add_dither` repeats. With the one extra sample, its period is not a
        # whole number of frame shifts, so frames that are a second apart do not get the same noise.
        fixed_noise = torch.randn(settings.fs + 1, generator=torch.Generator().manual_seed(0))
        self.register_buffer("fixed_noise", fixed_noise, persistent=False)

    def forward(self, waves: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Returns (batch, stacks, stack width) features that are zero in the padding, and each row's count of stacks.

        `waves` is (batch, samples), and `frames` has each row's number of frames before stacking.
        """
        settings = self.settings
        if not settings.upsacle_samples:
            waves = waves * (1 / PCM_SCALE)  # cancels the scaling that the filter bank always does
        if settings.dither:
            waves = self._add_dither(waves)
        features = self.bank(waves)
        if settings.lfr_m > 1 or settings.lfr_n > 1:
            features = self._stack_frames(features, frames)
        stacks = (frames + settings.lfr_n - 1) // settings.lfr_n
        stack_mask = length_mask(stacks, features.shape[1])[..., None]
        return (features + self.shift) * self.scale * stack_mask, stacks

    def _add_dither(self, waves: Tensor) -> Tensor:
        """Adds faint noise. FunASR adds random noise in decoding too. Here, that noise is fixed, so results repeat."""
        if self.training:
            noise = torch.randn_like(waves)
        else:
            samples = waves.shape[1]
            noise = self.fixed_noise.repeat(samples // len(self.fixed_noise) + 1)[:samples]
        return waves.add(noise, alpha=self.settings.dither / PCM_SCALE)

    def _stack_frames(self, features: Tensor, frames: Tensor) -> Tensor:
        """Maps (batch, frames, n_mels) to (batch, stacks, stack width). A row's edge frames repeat beyond its ends.

        With `lfr_m` = 3 and `lfr_n` = 2, a row of 5 frames gives stacks of the frames (0, 0, 1), (1, 2, 3), (3, 4, 4).
        """
        stack_size = self.settings.lfr_m
        device = features.device
        centres = torch.arange(0, features.shape[1], self.settings.lfr_n, device=device)
        indexes = centres[:, None] + torch.arange(stack_size, device=device) - (stack_size - 1) // 2
        last_frames = frames[:, None, None] - 1
        indexes = indexes.clamp_min(0).minimum(last_frames)  # (batch, stacks, stack size)
        rows = torch.arange(len(features), device=device)[:, None, None]
        return features[rows, indexes].flatten(2)


def measure_cmvn(settings: FrontendSettings, waves: Iterable[Wave]) -> bytes:
    """Returns the content of an `am.mvn` that normalises the features of these waves."""
    mean, deviation = measure_mean_and_deviation(_compute_raw_features(settings, waves), settings.stack_width)
    # Rounding hides the last bits, which depend on how many threads computed the sums.
    shift = (-mean).round(decimals=2)
    scale = (1 / deviation).round(decimals=3)
    return format_cmvn(Cmvn(shift.tolist(), scale.tolist()))


def _compute_raw_features(settings: FrontendSettings, waves: Iterable[Wave]) -> Iterator[Tensor]:
    """Yields (stacks, stack width) features without normalisation, for each wave that has at least one frame."""
    frontend = Frontend(settings, None).eval()
    for wave in waves:
        frames = settings.count_frames(len(wave))
        if frames:
            features, _ = frontend(torch.from_numpy(wave)[None], torch.tensor([frames]))
            yield features[0]
