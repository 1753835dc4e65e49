"""The training loop. `setup/loop_builder.py` builds the parts that it is given."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from accel_asr.checkpoint.saver import Saver
from accel_asr.checkpoint.state import State
from accel_asr.data.sampling.batches import Batch
from accel_asr.data.sampling.loader import iterating
from accel_asr.data.sampling.plan import BatchPlan
from accel_asr.engine import host
from accel_asr.engine.base import Engine
from accel_asr.engine.stop_monitor import StopMonitor, StopReason
from accel_asr.errors import RunError, TooLargeToDecode, UserError, is_out_of_memory
from accel_asr.inference.loss_sums import sums_from_output
from accel_asr.reporting.reporter import Reporter
from accel_asr.training.batch_norm import RunningStatistics
from accel_asr.training.fault_monitor import FaultMonitor
from accel_asr.training.metric_accumulator import MetricAccumulator, epoch_fields, train_fields
from accel_asr.training.progress import TrainingProgress
from accel_asr.training.step_results import StepResults
from accel_asr.training.validator import Validator
from accel_asr.utils.seeding import Stream, seed_everything


@dataclass
class Loop:
    """Every rank runs this loop, and all of them take the same branches."""

    seed: int
    state: State  # the counters and scores that a checkpoint stores
    progress: TrainingProgress
    batch_plan: BatchPlan
    engine: Engine  # hides the differences between one process, DDP, FSDP and DeepSpeed
    loader: Iterable[Batch]  # yields this rank's micro-batches, through all epochs
    accumulator: MetricAccumulator
    faults: FaultMonitor
    results: StepResults  # a queue of the steps whose loss and gradient norm have not been read from the device yet
    batch_norm: RunningStatistics
    validator: Validator
    saver: Saver
    reporter: Reporter
    stop_monitor: StopMonitor

    def run(self) -> StopReason:
        """Trains until the run is over or is told to stop, and saves. Returns `StopReason.NO` if the run is over."""
        state = self.state
        stop = StopReason.NO
        if state.step == 0 and self.progress.train.valid_at_start:  # the "base" is the model before the first step
            if not self.validator.score_base(state, self.should_stop_ignoring_time_limit):
                return self.stop_monitor.agreed_stop()
        elif state.validation_due:  # the previous launch was stopped during this validation
            self.validate_and_save(self.should_stop_ignoring_time_limit)
            if state.validation_due:  # it was stopped again
                stop = self.stop_monitor.agreed_stop()

        with host.gc_frozen(), iterating(self.loader) as batches:
            while not (stop or self.progress.is_over(state)):
                lr = self.progress.learning_rate(state)
                self.progress.advance(state)
                micro_batches = self.train_step(batches, lr)

                finished_epoch = self.progress.finished_epoch(state)  # None in the middle of an epoch
                stop, is_save_due = self.synchronize_ranks(micro_batches, finished_epoch)
                self.report(lr, finished_epoch)
                if self.progress.should_validate(state):
                    self.validate_and_save(self.stop_monitor.agreed_stop)
                    stop = self.stop_monitor.agreed_stop()
                elif is_save_due or stop:
                    self.save()

        self.saver.finish()
        is_complete = self.progress.is_over(state) and not state.validation_due
        return StopReason.NO if is_complete else stop

    def should_stop_ignoring_time_limit(self) -> bool:
        """Lets the validation that opens a launch outlast `train.max_hours`, or short launches would never train."""
        return self.stop_monitor.agreed_stop() > StopReason.MAX_HOURS  # every other reason has a higher value

    def train_step(self, batches: Iterator[Batch], lr: float) -> list[Batch]:
        """Takes one optimizer step over this rank's next `accumulate` micro-batches, and returns them."""
        engine = self.engine
        started = time.perf_counter()
        micro_batches = [next(batches) for _ in range(engine.accumulate)]
        data_wait = time.perf_counter() - started

        engine.set_learning_rate(lr)  # DeepSpeed steps inside the backward pass, so the rate is set before it
        with host.gc_paused():
            with engine.sharing_half_weights(), self.batch_norm.step():
                sums = self.forward_and_backward(micro_batches)
            grad_norm = engine.finish_step()

        self.results.add(micro_batches, sums, grad_norm, engine.next_loss_scale())
        self.accumulator.add_audio(micro_batches)
        self.accumulator.add_time(time.perf_counter() - started, data_wait)
        return micro_batches

    def forward_and_backward(self, micro_batches: Sequence[Batch]) -> list[dict[str, Any]]:
        """Computes the gradient of the mean loss over all targets of the step. Returns each micro-batch's sums."""
        accelerator = self.engine.accelerator
        model = self.engine.model
        device = self.engine.device
        # `batch.count` is the number of targets, such as tokens, that the micro-batch's loss is a sum over.
        local_targets = torch.full((1,), sum(batch.count for batch in micro_batches), device=device)
        step_targets = accelerator.gather(local_targets).sum().clamp_min(1)
        # Every engine averages over ranks and micro-batches. This undoes both, and divides by the targets instead.
        scale = accelerator.num_processes * len(micro_batches) / step_targets

        sums = []
        for batch in micro_batches:
            # Dropout then depends only on the micro-batch, so it is the same on any rank and after a resume.
            seed_everything(self.seed, Stream.FORWARD, batch.plan.epoch, batch.plan.index, device)
            batch.apply_pending_effects()
            with accelerator.accumulate(model):
                with self.batch_norm.forward_pass(is_real=bool(batch.rows)):
                    output = model(**batch.inputs)
                # A rank with no micro-batch left runs a filler without targets, which must add no gradient.
                accelerator.backward(output.loss * (scale if batch.count else 0.0))
            sums.append(sums_from_output(output, batch.count, self.accumulator.metrics))
        return sums

    def synchronize_ranks(self, micro_batches: Sequence[Batch], finished_epoch: int | None) -> tuple[StopReason, bool]:
        """Shares what each rank saw in this step, and reports its faults. Returns whether to stop, and to save."""
        self.results.count_arrived()
        local_flags = (
            self.saver.is_due(self.state.step, finished_epoch),
            self.results.has_skipped_step,
            any(batch.failures for batch in micro_batches),
        )
        stop, (is_save_due, has_skipped_step, has_unreadable_audio) = self.stop_monitor.agree(local_flags)
        if has_skipped_step:
            self.results.count_all()  # reports the skipped step, which all ranks must do together
        if has_unreadable_audio:
            self.faults.record_unreadable(micro_batches, self.state)
        return stop, is_save_due

    def report(self, lr: float, finished_epoch: int | None) -> None:
        """Moves the progress bar, and writes the `train` and `epoch` lines that are due."""
        state = self.state
        position = self.progress.display_position(state, *self.batch_plan.slice_at(state.epoch, state.position))
        self.reporter.advance(position)
        is_log_due = state.step % int(self.progress.train.log_every) == 0 or self.progress.steps_left(state) == 0
        if is_log_due or finished_epoch:
            self.update_totals()
        if is_log_due:
            fields = train_fields(state.unlogged, self.accumulator.metrics)
            if position.slices > 1:  # `data.slices` has an epoch visit the corpus in several parts
                fields["slice"] = position.slice
            if loss_scale := self.engine.loss_scale:
                fields["loss_scale"] = loss_scale[0]  # a pair: the fp16 scale, and the steps since it changed
            self.reporter.event("train", state.step, {"epoch": state.epoch, "lr": lr, **fields})
            state.unlogged = {}
        if finished_epoch:
            self.reporter.event("epoch", state.step, {"epoch": state.epoch, **epoch_fields(state.epoch_totals)})

    def update_totals(self) -> None:
        """Waits for the results of all steps so far, and adds those of all ranks to the state."""
        self.results.count_all()
        self.state.add_totals(self.accumulator.drain())

    def validate_and_save(self, should_stop: Callable[[], object]) -> None:
        """Validates, then saves. If the validation is stopped or fails, the checkpoint records that it is still due."""
        self.results.count_all()
        self.state.validation_due = True
        try:
            self.validator.validate(self.state, should_stop)
        except (UserError, TooLargeToDecode):  # saving needs every rank, and all ranks raise these two together
            self.save()
            raise
        except (RunError, RuntimeError, MemoryError) as error:
            # One of several ranks may raise these alone, and then cannot save. A single process saves, except after an
            # unknown error from torch, which may have left the device unusable.
            if self.engine.ranks.world_size == 1 and (isinstance(error, RunError) or is_out_of_memory(error)):
                self.save()
            raise
        self.save()

    def save(self) -> None:
        self.update_totals()
        self.state.loss_scale = self.engine.loss_scale
        self.state.metrics_lines = self.reporter.metrics_lines
        self.saver.save(self.state)
