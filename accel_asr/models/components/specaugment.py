"""SpecAugment for a whole micro-batch at once, on the device."""

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from accel_asr.job.schema import AugmentSection, Share, key


class SpecAugmentSection(AugmentSection):
    frequency_masks: NonNegativeInt = key(2, "Frequency masks per utterance.", le=1000)
    frequency_width: NonNegativeInt = key(15, "The widest frequency mask, in mel bins.")
    time_masks: NonNegativeInt = key(2, "Time masks per utterance.", le=1000)
    time_width: NonNegativeInt = key(40, "The widest time mask, in 10 ms frames.")
    time_share: Share = key(0.1, "The widest time mask, as a share of the utterance. The smaller limit holds.")


def spec_augment(features: Tensor, frames: Tensor, settings: SpecAugmentSection) -> Tensor:
    """Zero random bands and spans of normalised (batch, frames, bins) features."""
    _, length, bins = features.shape
    all_bins = torch.full_like(frames, bins)
    widest_span = (frames * settings.time_share).clamp_max(settings.time_width)
    spans = _masks(settings.time_masks, widest_span, frames, length)
    bands = _masks(settings.frequency_masks, all_bins.clamp_max(settings.frequency_width), all_bins, bins)
    return features.masked_fill(spans[:, :, None] | bands[:, None, :], 0.0)


def _masks(count: int, widest: Tensor, lengths: Tensor, size: int) -> Tensor:
    """(batch, size), true inside any of `count` ranges, each within its row's length."""
    draws = torch.rand(2, len(lengths), count, 1, device=lengths.device)
    widths = (draws[0] * (widest.floor()[:, None, None] + 1)).floor()
    starts = (draws[1] * (lengths[:, None, None] - widths + 1)).floor()
    positions = torch.arange(size, device=lengths.device)
    return ((positions >= starts) & (positions < starts + widths)).any(1)
