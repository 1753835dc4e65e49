"""What samples say about themselves: that they are silent, that their channels cancel, or that their scale is wrong."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Wave = NDArray[np.float32]

LOUDEST_PLAIN_FLOAT = 16.0  # mixing and lossy codecs overshoot 1, but not by 24 dB

_FULL_SCALES = (2.0**15, 2.0**23, 2.0**31)
_HEADROOM = 2.0
_LEAST_LOUD_SHARE = 0.01
_FAINTEST = 1e-7  # under one step of 24 bits. Opus decodes silence to numbers like 1e-34.
_ALAW_ZERO = 8 / 32768  # A-law has no code for 0
_CANCELLING = 0.3  # of `coherence`: a correlation of -0.7, or opposite channels whose gains differ by under 7.7 dB
# Shares of a clip's length. They are spread evenly, but at no fixed distance that a tone could keep step with.
_JUDGED_PLACES = np.sort(np.arange(4096) * (5**0.5 - 1) / 2 % 1)


def peak(samples: Wave) -> float:
    """It is not finite if any sample is not."""
    return max(float(samples.max()), -float(samples.min())) if samples.size else 0.0


def is_plainly_in_range(samples: Wave) -> bool:
    """Whether they are finite, and far too quiet for the scale of integers. It takes one quick pass."""
    values = samples.ravel("K")
    return bool(np.vdot(values, values) < len(values) / 10)


def is_silent(samples: Wave) -> bool:
    """Whether this is digital silence, as any codec gives it back."""
    if not samples.size:
        return True
    if abs(samples.item(samples.size // 2)) > _ALAW_ZERO:
        return False
    return peak(samples) <= _ALAW_ZERO and float(np.ptp(samples)) < _FAINTEST


def _covariance(samples: Wave) -> NDArray[np.float64]:
    """Of the channels of (frames, channels), up to a factor."""
    if len(samples) > len(_JUDGED_PLACES):
        places = (_JUDGED_PLACES * len(samples)).astype(np.intp)
        channels = np.array([channel[places] for channel in samples.T], np.float64)
    else:
        channels = samples.T.astype(np.float64, order="C")
    channels -= channels.mean(axis=1, keepdims=True)
    return np.einsum("af,bf->ab", channels, channels)


def coherence(samples: Wave) -> float:
    """The power of the channels' sum over the sum of their powers: 1 if they are unrelated, 0 if they cancel."""
    if not len(samples):
        return 1.0
    covariance = _covariance(samples)
    power = covariance.trace()
    return float(covariance.sum() / power) if power > _FAINTEST**2 else 1.0


def cancels(samples: Wave) -> bool:
    return samples.shape[1] > 1 and coherence(samples) < _CANCELLING


def mono(samples: Wave) -> Wave:
    """The mean of the channels, or the loudest one if they cancel."""
    if samples.shape[1] == 1:
        return np.ascontiguousarray(samples[:, 0])
    if cancels(samples):
        return np.ascontiguousarray(samples[:, _covariance(samples).diagonal().argmax()])
    if samples.shape[1] > 2:
        return samples.mean(axis=1)
    # The same bits as `mean` gives, several times faster. Its sum starts at 0, which turns -0 into 0.
    wave = samples[:, 0] + np.float32(0)
    wave += samples[:, 1]
    wave /= 2
    return wave


def full_scale(blocks: Iterable[Wave]) -> float:
    """What a recording's floats must be divided by. It is 1 unless they are on the scale of integers."""
    highest = 0.0
    loud = sounding = 0
    for block in blocks:
        sizes = np.abs(block[np.isfinite(block)])
        highest = max(highest, float(sizes.max(initial=0)))
        loud += int(np.count_nonzero(sizes > 1))
        sounding += int(np.count_nonzero(sizes))
    if highest <= LOUDEST_PLAIN_FLOAT or loud < _LEAST_LOUD_SHARE * sounding:  # a few clicks do not set the scale
        return 1.0
    return next((scale for scale in _FULL_SCALES if highest <= _HEADROOM * scale), highest)
