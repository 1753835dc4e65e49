"""Checks that a job's micro-batches fit in memory, or finds the largest `data.batch_seconds` that does.

The budget is the maximum seconds of padded audio in a micro-batch. All ranks call these functions together.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from accel_asr.data.sampling.plan import BatchPlan, slowest_speed
from accel_asr.errors import UserError
from accel_asr.training.setup.memory_probe import MemoryProbe

MIN_STEPS_PER_EPOCH = 20  # a rule of thumb: with fewer steps a small corpus is learnt slowly, however fast a step is

# The share of the free memory that "auto" leaves unused. These are safety margins, and not exact needs.
_GPU_RESERVE = 0.1  # for fragmentation and communication buffers
_CUDA_GRAPHS_RESERVE = 0.3  # validation cannot use the memory that CUDA graphs keep
_HOST_RESERVE = 0.6  # also covers the peaks that the estimate for a host leaves out

_MAX_BUDGET_SECONDS = 10**6  # the largest `data.batch_seconds` that a job accepts
_SEARCH_TOLERANCE = 1.05  # the search ends when its bounds are this close
_OTHER_WAYS = "train.gradient_checkpointing = true, a lower data.max_seconds, and FSDP or ZeRO also save memory."


class Budget(NamedTuple):
    seconds: float
    explanation: str  # why it is not larger


def require_batches_to_fit(probe: MemoryProbe) -> None:
    """Raises `UserError` on all ranks if the job's largest micro-batches do not fit on one of them."""
    plan = probe.data.batch_plan
    # No memory is held in reserve, so the user's own size is refused only if it does not fit at all. The model, the
    # estimate and the real passes are checked in turn. Each gives None, or a message on what does not fit.
    with probe.filled_device(reserve_share=0.0) as model_failure:
        local_failure = model_failure or probe.estimate(plan) or probe.run(plan)
    if failure := probe.engine.ranks.first_truthy(local_failure):
        settings = probe.job.data
        key = "batch_size" if settings.batch_size else "batch_seconds"
        raise UserError(
            f"Out of memory in a dry run, before any training: {failure}. Lower data.{key} (now "
            f'{getattr(settings, key):g}) and raise train.accumulate, or set data.batch_seconds = "auto". '
            f"{_OTHER_WAYS} train.try_batches = false skips the dry run."
        )


def find_largest_budget(probe: MemoryProbe, batches_per_step: int) -> Budget:
    """Returns the largest budget that fits on every rank and still leaves an epoch enough steps."""
    lowest, highest = _budget_range(probe, batches_per_step)
    seconds = highest
    with probe.filled_device(_reserve_share(probe)) as local_failure:
        # A host that runs out of memory kills the process. So the search runs twice: first on estimates, and then with
        # real passes, up to the budget that the estimates allow. A failure is a message on what does not fit.
        for check in (probe.estimate, probe.run):
            check_budget = partial(_check_budget, probe, check)
            local_failure = local_failure or check_budget(lowest)
            if not local_failure:
                seconds = _search(check_budget, lowest, seconds)

    ranks = probe.engine.ranks
    if failure := ranks.first_truthy(local_failure):
        raise UserError(f"Out of memory with the smallest data.batch_seconds, {lowest}: {failure}. {_OTHER_WAYS}")
    seconds = min(ranks.all_gather(seconds))
    explanation = "the most that fits" if seconds < highest else "since more would leave an epoch too few steps"
    return Budget(float(seconds), explanation)


def _budget_range(probe: MemoryProbe, batches_per_step: int) -> tuple[int, int]:
    """Returns the lowest and the highest budget to try, in seconds.

    The lowest just holds the longest utterance, as slowed down by speed perturbation. The highest still leaves an epoch
    about `MIN_STEPS_PER_EPOCH` steps.
    """
    seconds = probe.data.train.seconds
    min_seconds = probe.family.least_seconds  # shorter audio is padded to this
    longest_seconds = seconds.max() / slowest_speed(probe.job.augment.active_speeds)
    lowest = math.ceil(max(longest_seconds, min_seconds))
    epoch_seconds = probe.data.batch_plan.utterances * seconds.clip(min_seconds).mean()
    highest = min(int(epoch_seconds / (MIN_STEPS_PER_EPOCH * batches_per_step)), _MAX_BUDGET_SECONDS)
    return lowest, max(highest, lowest)


def _reserve_share(probe: MemoryProbe) -> float:
    if probe.engine.device.type != "cuda":
        return _HOST_RESERVE
    return _CUDA_GRAPHS_RESERVE if probe.job.train.compile == "graphs" else _GPU_RESERVE


def _check_budget(probe: MemoryProbe, check: Callable[[BatchPlan], str | None], seconds: int) -> str | None:
    """Plans the micro-batches for this budget, and returns why `check` finds that they do not fit, or None."""
    return check(probe.data.with_batch_seconds(float(seconds), probe.job, probe.family).batch_plan)


def _search(fails: Callable[[int], object], lowest: int, highest: int) -> int:
    """Returns the largest budget in the range that does not fail. `lowest` is known to pass.

    It doubles the budget until one fails, and then bisects by the geometric mean, to within 5% or one second.
    Starting at the top could exhaust the host's memory, since a pass makes its audio there even for a GPU.
    """
    passing = lowest
    upper = min(2 * passing, highest)
    while passing < highest and not fails(upper):
        passing = upper
        upper = min(2 * upper, highest)
    while upper > max(passing * _SEARCH_TOLERANCE, passing + 1):
        middle = max(round(math.sqrt(passing * upper)), passing + 1)
        if fails(middle):
            upper = middle
        else:
            passing = middle
    return passing
