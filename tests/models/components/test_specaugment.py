import torch

from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment


def test_spec_augment_masks_each_row_separately_and_within_its_limits():
    torch.manual_seed(0)
    frames = torch.tensor([200, 50] * 20)
    masked = spec_augment(torch.ones(40, 200, 80), frames, SpecAugmentSection()) == 0
    spans, bands = masked.all(2), masked.all(1)
    assert (spans.sum(1) <= 2 * 0.1 * frames).all() and not spans[1::2, 50:].any() and spans.any(1).sum() > 30
    assert bands.sum(1).max() <= 30 and len(bands.unique(dim=0)) > 30
