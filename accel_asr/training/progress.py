"""The course of a run: where a step takes it, at which learning rate, and when it is over."""

import math
from dataclasses import dataclass

from accel_asr.checkpoint.ranking import is_out_of_patience
from accel_asr.checkpoint.state import State
from accel_asr.job import OptimSection, TrainSection
from accel_asr.reporting.live import ProgressPosition
from accel_asr.training import optimizer as optim


@dataclass(frozen=True)
class TrainingProgress:
    train: TrainSection
    optim: OptimSection
    metric: str  # the one that patience watches
    step_batches: int  # micro-batches per step in this start

    def advance(self, state: State) -> None:
        state.epoch, state.position = self._next_position(state)
        if state.position == 0:
            state.epoch_totals, state.unreadable = {}, 0
        state.position = min(state.position + self.step_batches, state.epoch_batches)
        state.step, state.scores = state.step + 1, {}

    def _next_position(self, state: State) -> tuple[int, int]:
        return (state.epoch + 1, 0) if state.position == state.epoch_batches else (state.epoch, state.position)

    def finished_epoch(self, state: State) -> int | None:
        """The epoch that the last step completed, if it did."""
        return state.epoch if state.position == state.epoch_batches else None

    def schedule_length(self, state: State) -> int:
        return self.train.steps or (self.train.epochs or 0) * self._schedule_steps_per_epoch(state)

    def _schedule_steps_per_epoch(self, state: State) -> int:
        return math.ceil(state.epoch_batches / state.schedule_batches_per_step)

    def learning_rate(self, state: State) -> float:
        """For the next step. With a length in epochs it follows the data, so it ends on time at any step size."""
        done: float = state.step
        if self.train.steps is None:
            epoch, position = self._next_position(state)
            done = (epoch - 1) * self._schedule_steps_per_epoch(state) + position / state.schedule_batches_per_step
        return optim.learning_rate(self.optim, done + 1, self.schedule_length(state))

    def steps_left(self, state: State) -> int:
        if self.train.steps is not None:
            return max(self.train.steps - state.step, 0)
        later_epochs = (self.train.epochs or 0) - state.epoch
        in_this_epoch = math.ceil((state.epoch_batches - state.position) / self.step_batches)
        return (
            0 if later_epochs < 0 else in_this_epoch + later_epochs * math.ceil(state.epoch_batches / self.step_batches)
        )

    def place(self, state: State, slice_number: int, slices: int, slice_end: int) -> ProgressPosition:
        left = self.steps_left(state)
        in_slice, in_epoch = (
            min(math.ceil((end - state.position) / self.step_batches), left) for end in (slice_end, state.epoch_batches)
        )
        return ProgressPosition(state.step, state.epoch, slice_number, slices, in_slice, in_epoch, left)

    def is_out_of_patience(self, state: State) -> bool:
        return is_out_of_patience(state.history, self.metric, self.train.patience)

    def is_over(self, state: State) -> bool:
        return self.steps_left(state) == 0 or self.is_out_of_patience(state)

    def validation_falls(self, state: State) -> bool:
        every, epoch = self.train.valid_every, self.finished_epoch(state)
        on_epoch = epoch is not None and every.falls_on("epoch", epoch)
        return on_epoch or every.falls_on("step", state.step) or self.steps_left(state) == 0
