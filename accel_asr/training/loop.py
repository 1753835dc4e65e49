"""The training loop."""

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
from accel_asr.engine.plain import Engine
from accel_asr.engine.stop_monitor import StopMonitor, StopReason
from accel_asr.errors import RunError, TooLargeToDecode, UserError, is_out_of_memory
from accel_asr.inference.evaluator import Validator
from accel_asr.reporting.reporter import Reporter
from accel_asr.training import metric_accumulator as totals
from accel_asr.training.batch_norm import RunningStatistics
from accel_asr.training.fault_monitor import FaultMonitor
from accel_asr.training.progress import TrainingProgress
from accel_asr.training.step_results import StepResults
from accel_asr.utils.seeding import Stream, seed_everything


@dataclass
class Loop:
    seed: int
    state: State
    progress: TrainingProgress
    plan: BatchPlan
    engine: Engine
    loader: Iterable[Batch]
    totals: totals.MetricAccumulator
    faults: FaultMonitor
    results: StepResults
    statistics: RunningStatistics
    validator: Validator
    saver: Saver
    reporter: Reporter
    stop_monitor: StopMonitor

    def run(self) -> StopReason:
        """Train until the run is over or told to stop. Either way it ends with a checkpoint on disk."""
        state, progress, stop_monitor = self.state, self.progress, self.stop_monitor
        stop = StopReason.NO
        # The time limit lets these validations finish, or a run of short starts might never get past them.
        if state.step == 0 and progress.train.valid_at_start:
            if not self.validator.validate_first(state, lambda: stop_monitor.agreed_stop() > StopReason.MAX_HOURS):
                return stop_monitor.agreed_stop()
        elif state.validation_due:
            self.validate_and_save(lambda: stop_monitor.agreed_stop() > StopReason.MAX_HOURS)
            stop = stop_monitor.agreed_stop() if state.validation_due else StopReason.NO

        with host.gc_frozen(), iterating(self.loader) as batches:
            while not (stop or progress.is_over(state)):
                rate = progress.learning_rate(state)
                progress.advance(state)
                window = self.train_step(batches, rate)

                epoch = progress.finished_epoch(state)
                unreadable = any(batch.failures for batch in window)
                self.results.count_arrived()
                flags = self.saver.is_due(state.step, epoch), self.results.has_skipped_step, unreadable
                stop, (save_due, any_skipped, any_unreadable) = stop_monitor.agree(flags)
                if any_skipped:
                    self.results.count_all()
                if any_unreadable:
                    self.faults.unreadable(window, state)

                self.report(rate, epoch)
                if progress.validation_falls(state):
                    self.validate_and_save(stop_monitor.agreed_stop)
                    stop = stop_monitor.agreed_stop()
                elif save_due or stop:
                    self.save()

        self.saver.finish()
        return StopReason.NO if progress.is_over(state) and not state.validation_due else stop

    def train_step(self, batches: Iterator[Batch], rate: float) -> list[Batch]:
        """One optimizer step, over this rank's next `accumulate` micro-batches."""
        engine, started = self.engine, time.perf_counter()
        window = [next(batches) for _ in range(engine.accumulate)]
        wait = time.perf_counter() - started

        engine.set_learning_rate(rate)  # before the backward pass, inside which DeepSpeed steps
        with host.gc_paused():
            with engine.step_weights(), self.statistics.step():
                sums = self.forward_and_backward(window)
            norm = engine.finish_step()

        self.results.add(window, sums, norm, engine.next_loss_scale())
        self.totals.add_audio(window)
        self.totals.add_time(time.perf_counter() - started, wait)
        return window

    def forward_and_backward(self, window: Sequence[Batch]) -> list[dict[str, Any]]:
        """Leaves the gradient of the mean loss over every target of the step, on all ranks."""
        accelerator, model, device = self.engine.accelerator, self.engine.model, self.engine.device
        own_targets = torch.full((1,), sum(batch.count for batch in window), device=device)
        targets = accelerator.gather(own_targets).sum().clamp_min(1)
        # Every engine averages over ranks and over the window. This undoes both, and divides by the targets once.
        scale = accelerator.num_processes * len(window) / targets

        sums = []
        for batch in window:
            seed_everything(self.seed, Stream.FORWARD, batch.plan.epoch, batch.plan.index, device)
            with accelerator.accumulate(model):
                with self.statistics.forward_pass(is_real=bool(batch.rows)):
                    output = model(**batch.inputs)
                accelerator.backward(output.loss * (scale if batch.count else 0.0))
            sums.append(totals.sums_of(output, batch.count, self.totals.metrics))
        return sums

    def report(self, rate: float, finished_epoch: int | None) -> None:
        state, left = self.state, self.progress.steps_left(self.state)
        place = self.progress.place(state, *self.plan.slice_at(state.epoch, state.position))
        self.reporter.advance(place)
        log_due = state.step % int(self.progress.train.log_every) == 0 or left == 0
        if log_due or finished_epoch:
            self.update_totals()
        if log_due:
            fields = totals.train_fields(state.unlogged, self.totals.metrics)
            if place.slices > 1:
                fields["slice"] = place.slice
            if scale := self.engine.loss_scale:
                fields["loss_scale"] = scale[0]
            self.reporter.event("train", state.step, {"epoch": state.epoch, "lr": rate, **fields})
            state.unlogged = {}
        if finished_epoch:
            self.reporter.event("epoch", state.step, {"epoch": state.epoch, **totals.epoch_fields(state.epoch_totals)})

    def update_totals(self) -> None:
        self.results.count_all()
        self.state.add_totals(self.totals.drain())

    def validate_and_save(self, should_stop: Callable[[], object]) -> None:
        """If a stop, bad data or a lack of memory ends the validation, the step is saved with it still due."""
        self.results.count_all()
        self.state.validation_due = True
        try:
            self.validator.validate(self.state, should_stop)
        except (UserError, TooLargeToDecode):  # saving takes all ranks, and all of them raise these two
            self.save()
            raise
        except (RunError, RuntimeError, MemoryError) as error:
            if self.engine.ranks.world_size == 1 and (isinstance(error, RunError) or is_out_of_memory(error)):
                self.save()
            raise
        self.save()

    def save(self) -> None:
        state = self.state
        self.update_totals()
        state.loss_scale, state.metrics_lines = self.engine.loss_scale, self.reporter.metrics_lines
        self.saver.save(state)
