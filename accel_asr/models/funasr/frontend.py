"""FunASR's WavFrontend, batched on the device: the filter bank, frame stacking, and `am.mvn`."""

import math
from collections.abc import Iterable
from typing import Literal

import torch
from pydantic import BaseModel, NonNegativeFloat, PositiveInt, ValidationError
from torch import Tensor, nn

from accel_asr.data.audio.audio_io import Wave
from accel_asr.errors import UserError
from accel_asr.models.components.features import FilterBank, length_mask
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr import files

_FULL_SCALE = 32768
_LEAST_DEVIATION = 1.0


class Settings(BaseModel):
    """`frontend_conf`, under FunASR's names and with its defaults."""

    fs: PositiveInt = 16_000
    window: Literal["hamming", "hanning", "povey"] = "hamming"
    n_mels: PositiveInt = 80
    frame_length: PositiveInt = 25
    frame_shift: PositiveInt = 10
    lfr_m: PositiveInt = 1  # frames that are stacked
    lfr_n: PositiveInt = 1  # frames from one stack to the next
    dither: NonNegativeFloat = 1.0
    snip_edges: Literal[True] = True
    upsacle_samples: bool = True

    @classmethod
    def of(cls, config: configs.Config, place: str) -> "Settings":
        if config.get("frontend") not in ("WavFrontend", "wav_frontend"):
            raise UserError(f'{place}: the frontend is "{config.get("frontend")}", and only WavFrontend is supported.')
        try:
            return cls.model_validate(config.get("frontend_conf") or {})
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(["frontend_conf", *map(str, first["loc"])])
            raise UserError(f"{place}: {key} {first['msg'].removeprefix('Input ')}.") from None

    @property
    def width(self) -> int:
        return self.n_mels * self.lfr_m

    @property
    def size(self) -> int:
        return self.fs * self.frame_length // 1000

    @property
    def hop(self) -> int:
        return self.fs * self.frame_shift // 1000

    def frames(self, samples: int) -> int:
        return max(0, (samples - self.size) // self.hop + 1)

    def stacks(self, samples: int) -> int:
        return math.ceil(self.frames(samples) / self.lfr_n)

    def samples_for(self, stacks: int) -> int:
        return self.size + (stacks - 1) * self.lfr_n * self.hop


class Frontend(nn.Module):
    shift: Tensor
    scale: Tensor
    noise: Tensor

    def __init__(self, settings: Settings, statistics: bytes | None) -> None:
        super().__init__()
        self.settings, width = settings, settings.width
        self.gain = 1 if settings.upsacle_samples else 1 / _FULL_SCALE
        window = (torch.hamming_window if settings.window == "hamming" else torch.hann_window)(settings.size, False)
        window = window**0.85 if settings.window == "povey" else window
        self.bank = FilterBank(settings.n_mels, settings.fs, window, settings.hop)
        shift, scale = files.parse_statistics(statistics.decode()) if statistics else ([0.0] * width, [1.0] * width)
        if len(shift) < width:
            raise UserError(f"am.mvn has {len(shift)} means, but frontend_conf makes {width} features a frame.")
        self.register_buffer("shift", torch.tensor(shift[:width]), persistent=False)
        self.register_buffer("scale", torch.tensor(scale[:width]), persistent=False)
        noise = torch.randn(settings.fs + 1, generator=torch.Generator().manual_seed(0))
        self.register_buffer("noise", noise, persistent=False)

    def _dithered(self, waves: Tensor) -> Tensor:
        """FunASR dithers in decoding too. There every utterance gets the same noise, so that its text repeats."""
        if self.training:
            noise = torch.randn_like(waves)
        else:
            noise = self.noise.repeat(waves.shape[1] // len(self.noise) + 1)[: waves.shape[1]]
        return waves.add(noise, alpha=self.settings.dither / _FULL_SCALE)

    def forward(self, waves: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, stacks, width), zero past each utterance's end, and the stacks of each."""
        stack, step = self.settings.lfr_m, self.settings.lfr_n
        waves = waves if self.gain == 1 else waves * self.gain
        features = self.bank(self._dithered(waves) if self.settings.dither else waves)
        if (stack, step) != (1, 1):  # the first and the last frame repeat at the edges
            starts = torch.arange(0, features.shape[1], step, device=waves.device)
            taken = (starts[:, None] + torch.arange(stack, device=waves.device) - (stack - 1) // 2).clamp_min(0)
            rows = torch.arange(len(waves), device=waves.device)[:, None, None]
            features = features[rows, taken.minimum(frames[:, None, None] - 1)].flatten(2)
        stacks = (frames + step - 1) // step
        return (features + self.shift) * self.scale * length_mask(stacks, features.shape[1])[..., None], stacks


def measure_statistics(settings: Settings, waves: Iterable[Wave]) -> bytes:
    """An `am.mvn` for these waves."""
    frontend, sums = Frontend(settings, None).eval(), torch.zeros(3, settings.width, dtype=torch.float64)
    for wave in waves:
        if frames := settings.frames(len(wave)):
            features = frontend(torch.from_numpy(wave)[None], torch.tensor([frames]))[0][0].double()
            if features.isfinite().all():
                sums += torch.stack([(features**power).sum(0) for power in range(3)])
    mean, square = sums[1:] / sums[0].clamp_min(1)
    deviation = (square - mean.square()).clamp_min(_LEAST_DEVIATION**2).sqrt()
    # Rounded, so that the number of threads that summed them does not show.
    return files.statistics_file((-mean).round(decimals=2).tolist(), (1 / deviation).round(decimals=3).tolist())
