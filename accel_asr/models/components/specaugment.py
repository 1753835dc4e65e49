"""SpecAugment's time and frequency masks, drawn for a whole batch at once on the model's device."""

from typing import Self

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from accel_asr.job.schema import AugmentSection, Share, key

_FRAME_SECONDS = 0.01  # `time_width` counts frames of this length


class SpecAugmentSection(AugmentSection):
    """The job's [augment] section, for the families that use `spec_augment`."""

    frequency_masks: NonNegativeInt = key(2, "Each utterance gets this many frequency masks.", le=1000)
    frequency_width: NonNegativeInt = key(15, "A frequency mask covers at most this many mel bins.")
    time_masks: NonNegativeInt = key(2, "Each utterance gets this many time masks.", le=1000)
    time_width: NonNegativeInt = key(40, "A time mask covers at most this many frames of 10 ms.")
    time_share: Share = key(0.1, "A time mask also covers at most this share of the utterance.")

    def at_frame_rate(self, frames: int, seconds: float) -> Self:
        """Returns the settings for features with `frames` frames in `seconds`. The widest time mask lasts as long."""
        time_scale = _FRAME_SECONDS * frames / seconds  # 0.5 for frames of 20 ms
        return self.model_copy(update={"time_width": round(self.time_width * time_scale)})


def spec_augment(features: Tensor, frames: Tensor, settings: SpecAugmentSection, filter_banks: int = 1) -> Tensor:
    """Returns the features with random ranges of frames and of mel bins set to zero, separately in each row.

    `features` is (batch, frames, bins) and normalised, so zero is about its mean. `frames` has each row's length.
    A frame may hold several `filter_banks` side by side, such as stacked frames. The same bins are masked in each.
    """
    _, padded_frames, width = features.shape
    bins = width // filter_banks
    bins_per_row = torch.full_like(frames, bins)
    max_time_widths = (frames * settings.time_share).clamp_max(settings.time_width)
    max_frequency_widths = bins_per_row.clamp_max(settings.frequency_width)
    time_mask = _draw_mask(settings.time_masks, max_time_widths, frames, padded_frames)
    frequency_mask = _draw_mask(settings.frequency_masks, max_frequency_widths, bins_per_row, bins)
    frequency_mask = frequency_mask.repeat(1, filter_banks)
    return features.masked_fill(time_mask[:, :, None] | frequency_mask[:, None, :], 0.0)


def _draw_mask(range_count: int, max_widths: Tensor, lengths: Tensor, size: int) -> Tensor:
    """Returns a (batch, size) mask that is true inside `range_count` random ranges of each row.

    A range is from 0 to `max_widths[row]` wide, and lies within the first `lengths[row]` positions.
    """
    width_draws, start_draws = torch.rand(2, len(lengths), range_count, 1, device=lengths.device)
    # The draws lie in [0, 1), so floor(draw * (n + 1)) is a uniform integer from 0 to n inclusive.
    widths = (width_draws * (max_widths.floor()[:, None, None] + 1)).floor()  # (batch, ranges, 1)
    starts = (start_draws * (lengths[:, None, None] - widths + 1)).floor()
    positions = torch.arange(size, device=lengths.device)
    return ((positions >= starts) & (positions < starts + widths)).any(1)
