"""Keeps the number of micro-batches in a step the same when a run resumes on another number of ranks."""

from collections.abc import Collection

from accel_asr.checkpoint.state import State
from accel_asr.data.sampling.plan import StepShape
from accel_asr.job import TrainSection
from accel_asr.utils.text import format_count


def record_step_size(settings: TrainSection, state: State, changed_keys: Collection[str], world_size: int) -> None:
    """Stores in the state how many micro-batches the job asks for in a step, over all ranks.

    `train.accumulate` counts per rank, so it is multiplied by the world size only in a new run, or if a resume sets it
    anew. For example, a run that began with 2 on each of 4 ranks keeps its 8, and on 2 ranks each accumulates 4.
    """
    is_set_anew = "train.accumulate" in changed_keys or "train.batches_per_step" in changed_keys
    if settings.batches_per_step is not None:
        state.batches_per_step = settings.batches_per_step
    elif state.step == 0 or is_set_anew:
        state.batches_per_step = (settings.accumulate or 1) * world_size
    if state.step == 0:  # the learning rate schedule keeps counting in steps of this first size
        state.schedule_batches_per_step = state.batches_per_step


def share_step_between_ranks(settings: TrainSection, wanted: int, world_size: int) -> tuple[StepShape, list[str]]:
    """Returns how the ranks share a step of `wanted` micro-batches, and a warning if they cannot do so evenly."""
    if wanted % world_size == 0:
        return StepShape(wanted, world_size), []

    uneven = f"{format_count(world_size, 'rank')} cannot share a step of {format_count(wanted, 'micro-batch')} evenly"
    if settings.batches_per_step is not None:
        # The user has asked for this exact size, so it is kept. A rank with no micro-batch left runs a filler, whose
        # loss counts for nothing. `shape.slots` counts the passes of all ranks, including those fillers.
        shape = StepShape(wanted, world_size)
        return shape, [f"{uneven}, so each step wastes {format_count(shape.slots - wanted, 'pass')} on fillers."]

    nearest_multiple = max(round(wanted / world_size), 1) * world_size
    warning = (
        f"{uneven}, so the step's size is now {nearest_multiple} and the run will differ from an unbroken one. "
        f"To keep the size at the cost of some wasted passes, add --set train.batches_per_step={wanted}."
    )
    return StepShape(nearest_multiple, world_size), [warning]
