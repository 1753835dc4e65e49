"""The learning rate schedules. The rate is a pure function of the step, so no scheduler state is saved.

To add a schedule, add a case to `learning_rate`, and its name to `OptimSection.schedule` in `job/schema.py`.
"""

import math

from accel_asr.job import OptimSection

# The tri-stage schedule warms up from this share of the peak rate, holds the peak until half of the run is over,
# and then decays exponentially to this share again.
_TRI_STAGE_FLOOR = 0.01
_MAX_AUTO_WARMUP_STEPS = 10_000


def warmup_length(settings: OptimSection, total_steps: int) -> int:
    """Returns the number of warm-up steps. "auto" means a tenth of the run, but at most 10,000 steps."""
    if settings.warmup_steps == "auto":
        return min(total_steps // 10, _MAX_AUTO_WARMUP_STEPS)
    return settings.warmup_steps


def learning_rate(settings: OptimSection, step: float, total_steps: int) -> float:
    """Returns the learning rate of a step, counted from 1.

    The rate peaks on the last warm-up step, and no step gets a rate of zero.
    `step` can be fractional after a resume has changed the number of micro-batches in a step.
    """
    warmup = warmup_length(settings, total_steps)
    if step <= warmup:
        floor = _TRI_STAGE_FLOOR if settings.schedule == "tri-stage" else 0.0
        return settings.lr * (floor + (1 - floor) * step / warmup)

    # The share of the decay that was over before this step. With the `- 1`, it is 0 on the first step after the
    # warm-up, and stays below 1 on the last step, whose rate would otherwise be zero.
    decay_share = min(max(step - 1 - warmup, 0) / max(total_steps - warmup, 1), 1.0)
    match settings.schedule:
        case "cosine":
            return settings.lr * (1 + math.cos(math.pi * decay_share)) / 2
        case "linear":
            return settings.lr * (1 - decay_share)
        case "inverse-sqrt":
            return settings.lr * math.sqrt(max(warmup, 1) / step)
        case "tri-stage":
            hold_end = max(warmup, total_steps / 2)
            exponent = max(step - hold_end, 0) / max(total_steps - hold_end, 1)
            return settings.lr * _TRI_STAGE_FLOOR**exponent
        case "constant":
            return settings.lr
