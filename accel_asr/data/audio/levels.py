"""Inspects decoded samples for silence, for channels that cancel and for a wrong scale, and mixes them to mono.

Samples have the shape (frames, channels), where a frame is one sample of each channel. A mono wave is (frames,).
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Wave = NDArray[np.float32]

# Float samples should lie in [-1, 1]. Mixing and lossy codecs overshoot that, but not by this much (24 dB). Louder
# samples are probably on an integer scale: integers that were stored as floats without being divided.
MAX_UNIT_SCALE_PEAK = 16.0

_INTEGER_FULL_SCALES = (2.0**15, 2.0**23, 2.0**31)  # for 16, 24 and 32 bits
# The smallest of those scales that brings the peak down to this is chosen. It is above 1 so that audio which slightly
# overshoots 16 bits is not taken for very quiet audio of 24 bits.
_MAX_SCALED_PEAK = 2.0
# This fraction of the nonzero samples must lie beyond [-1, 1], so that a few clicks cannot set the scale.
_MIN_OUT_OF_RANGE_FRACTION = 0.01

_SILENCE_AMPLITUDE = 1e-7  # less than one step of 24 bits; Opus decodes silence to numbers like 1e-34
_ALAW_SILENCE_LEVEL = 8 / 32768  # A-law has no code for 0, so its silence is this constant

# Channels cancel if `measure_coherence` is below this rule of thumb. Two channels of equal level are below it if their
# correlation is under -0.7. A channel and its inverted copy are below it if their levels differ by less than 7.7 dB.
_MAX_CANCELLING_COHERENCE = 0.3
# The frames that a covariance is estimated from, as fractions of a clip's length. The fractional parts of multiples of
# the golden ratio are spread evenly over [0, 1), but have no fixed spacing that a tone could keep in step with.
_COVARIANCE_POSITIONS = np.sort(np.arange(4096) * (5**0.5 - 1) / 2 % 1)


def measure_peak(samples: Wave) -> float:
    """Returns the largest absolute value of the samples. It is NaN or infinite if any sample is."""
    if not samples.size:
        return 0.0
    return max(float(samples.max()), -float(samples.min()))


def is_clearly_in_range(samples: Wave) -> bool:
    """Returns whether the samples are finite, and far too quiet to be on an integer scale.

    It is a shortcut that takes one quick pass. False proves nothing: the caller must then measure the peak.
    """
    values = samples.ravel("K")  # in the order of memory, which avoids a copy
    energy = np.vdot(values, values)
    return bool(energy < len(values) / 10)  # the mean square is below 0.1; this is False for NaN and infinity


def is_silent(samples: Wave) -> bool:
    """Returns whether the samples are digital silence, in any of the forms that codecs decode it to."""
    if not samples.size:
        return True
    middle_sample = samples.item(samples.size // 2)
    if abs(middle_sample) > _ALAW_SILENCE_LEVEL:  # this settles nearly every clip without a pass over it
        return False
    # Silence is a constant, which is 0 or as small as A-law's. `ptp` is the maximum minus the minimum.
    return measure_peak(samples) <= _ALAW_SILENCE_LEVEL and float(np.ptp(samples)) < _SILENCE_AMPLITUDE


def measure_coherence(samples: Wave) -> float:
    """Returns the power of the channels' sum divided by the sum of their powers.

    It is 0 if the channels cancel, 1 if they are unrelated or silent, and up to the number of channels if they are
    identical. It is one number for the whole signal, and not the spectral coherence of signal processing.
    """
    if not len(samples):
        return 1.0
    covariance = _estimate_covariance(samples)
    total_power = covariance.trace()
    return float(covariance.sum() / total_power) if total_power > _SILENCE_AMPLITUDE**2 else 1.0


def channels_cancel(samples: Wave) -> bool:
    """Returns whether mixing the channels would remove most of the signal, as when one has its polarity reversed."""
    return samples.shape[1] > 1 and measure_coherence(samples) < _MAX_CANCELLING_COHERENCE


def _estimate_covariance(samples: Wave) -> NDArray[np.float64]:
    """Returns the (channels, channels) covariance of the samples, up to a constant factor."""
    if len(samples) > len(_COVARIANCE_POSITIONS):
        frame_indices = (_COVARIANCE_POSITIONS * len(samples)).astype(np.intp)
        channels = np.array([channel[frame_indices] for channel in samples.T], np.float64)
    else:
        channels = samples.T.astype(np.float64, order="C")
    channels -= channels.mean(axis=1, keepdims=True)
    return np.einsum("af,bf->ab", channels, channels)  # channels @ channels.T


def pick_channel(samples: Wave, channel: int | None) -> Wave:
    """Returns one channel as (frames, 1), or all the channels if `channel` is None."""
    return samples if channel is None else samples[:, channel, None]


def mix_to_mono(samples: Wave) -> Wave:
    """Returns the mean of the channels, or the loudest channel if they cancel."""
    if samples.shape[1] == 1:
        return np.ascontiguousarray(samples[:, 0])
    if channels_cancel(samples):
        loudest_channel = _estimate_covariance(samples).diagonal().argmax()
        return np.ascontiguousarray(samples[:, loudest_channel])
    if samples.shape[1] > 2:
        return samples.mean(axis=1)
    # For stereo this gives the same bits as `mean`, several times faster. Adding 0 makes a copy, and turns -0 into 0 as
    # `mean` does.
    wave = samples[:, 0] + np.float32(0)
    wave += samples[:, 1]
    wave /= 2
    return wave


def find_full_scale(blocks: Iterable[Wave]) -> float:
    """Returns what to divide a recording's float samples by. That is 1, unless they are on an integer scale.

    The `blocks` together are the whole recording.
    """
    peak = 0.0
    out_of_range_count = 0
    nonzero_count = 0
    for block in blocks:
        magnitudes = np.abs(block[np.isfinite(block)])
        peak = max(peak, float(magnitudes.max(initial=0)))
        out_of_range_count += int(np.count_nonzero(magnitudes > 1))
        nonzero_count += int(np.count_nonzero(magnitudes))
    if peak <= MAX_UNIT_SCALE_PEAK or out_of_range_count < _MIN_OUT_OF_RANGE_FRACTION * nonzero_count:
        return 1.0
    for full_scale in _INTEGER_FULL_SCALES:
        if peak <= _MAX_SCALED_PEAK * full_scale:
            return full_scale
    return peak  # too loud even for 32 bits, so the peak is scaled to 1
