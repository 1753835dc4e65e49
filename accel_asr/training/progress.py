"""Tracks the step, epoch and learning rate, and decides when training validates and when it ends.

The counters themselves are in the checkpoint's `State`. Its `position` is the number of the current epoch's
micro-batches that have been trained on, and its `epoch_batches` is the number of micro-batches in an epoch.
Both count over all ranks. Epochs are numbered from 1. A run's length is either `train.steps` or `train.epochs`, and the
other of the two is None.
"""

import math
from dataclasses import dataclass

from accel_asr.checkpoint.ranking import is_out_of_patience
from accel_asr.checkpoint.state import State
from accel_asr.job import OptimSection, TrainSection
from accel_asr.reporting.live import ProgressPosition
from accel_asr.training import lr_schedule


def schedule_length(settings: TrainSection, state: State) -> int:
    """Returns the number of steps that the learning rate schedule spans."""
    if settings.steps is not None:
        return settings.steps
    return (settings.epochs or 0) * _schedule_steps_per_epoch(state)


def _schedule_steps_per_epoch(state: State) -> int:
    """Returns an epoch's length in steps of the size that the run began with, which is the schedule's unit."""
    return math.ceil(state.epoch_batches / state.schedule_batches_per_step)


def _next_position(state: State) -> tuple[int, int]:
    """Returns the epoch, and the position within it, at which the next step begins."""
    if state.position == state.epoch_batches:
        return state.epoch + 1, 0
    return state.epoch, state.position


@dataclass(frozen=True)
class TrainingProgress:
    """Answers questions about a `State` under the job's settings. Only `advance` changes the state."""

    train: TrainSection
    optim: OptimSection
    metric: str  # the validation score that early stopping watches
    batches_per_step: int  # micro-batches in a step, over all ranks

    def advance(self, state: State) -> None:
        """Moves the counters past the step that is about to be taken. An epoch's last step may be a smaller one."""
        state.epoch, state.position = _next_position(state)
        if state.position == 0:
            state.epoch_totals = {}
            state.unreadable = 0
        state.position = min(state.position + self.batches_per_step, state.epoch_batches)
        state.step += 1
        state.scores = {}  # these were the validation scores of the previous step

    def finished_epoch(self, state: State) -> int | None:
        """Returns the epoch that the last step completed, or None in the middle of an epoch."""
        return state.epoch if state.position == state.epoch_batches else None

    def learning_rate(self, state: State) -> float:
        """Returns the learning rate of the next step.

        If the run's length is given in epochs, the rate follows the position in the data. The schedule then ends
        with the run even if a resume has changed the size of a step.
        """
        steps_done: float = state.step
        if self.train.steps is None:
            epoch, position = _next_position(state)
            steps_done = (epoch - 1) * _schedule_steps_per_epoch(state) + position / state.schedule_batches_per_step
        return lr_schedule.learning_rate(self.optim, steps_done + 1, schedule_length(self.train, state))

    def steps_per_epoch(self, state: State) -> int:
        return math.ceil(state.epoch_batches / self.batches_per_step)

    def steps_left(self, state: State) -> int:
        """Returns the steps until the run reaches `train.steps` or `train.epochs`."""
        if self.train.steps is not None:
            return max(self.train.steps - state.step, 0)
        later_epochs = (self.train.epochs or 0) - state.epoch
        if later_epochs < 0:  # a resume has lowered `train.epochs` below the current epoch
            return 0
        return self._steps_until(state, state.epoch_batches) + later_epochs * self.steps_per_epoch(state)

    def _steps_until(self, state: State, position: int) -> int:
        return math.ceil((position - state.position) / self.batches_per_step)

    def display_position(self, state: State, slice_number: int, slice_count: int, slice_end: int) -> ProgressPosition:
        """Returns what the progress bar shows.

        An epoch visits a large corpus in several slices. `slice_end` is the position at which the current one ends.
        """
        left_in_run = self.steps_left(state)
        left_in_slice = min(self._steps_until(state, slice_end), left_in_run)
        left_in_epoch = min(self._steps_until(state, state.epoch_batches), left_in_run)
        return ProgressPosition(
            state.step, state.epoch, slice_number, slice_count, left_in_slice, left_in_epoch, left_in_run
        )

    def is_over(self, state: State) -> bool:
        """Returns whether the run has reached its length, or early stopping (`train.patience`) has ended it."""
        return self.steps_left(state) == 0 or is_out_of_patience(state.history, self.metric, self.train.patience)

    def should_validate(self, state: State) -> bool:
        """Returns whether the step that was just taken is followed by a validation. The last step always is."""
        interval = self.train.valid_every
        epoch = self.finished_epoch(state)
        if epoch is not None and interval.falls_on("epoch", epoch):
            return True
        return interval.falls_on("step", state.step) or self.steps_left(state) == 0
