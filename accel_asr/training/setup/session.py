"""One start of a run: assemble its parts, train, then average and test."""

import contextlib
import math
import shlex
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from accel_asr.checkpoint import base
from accel_asr.checkpoint.branching import branch_from
from accel_asr.checkpoint.saver import CheckpointTemplate, Saver, SaverConfig, fits_a_host_copy
from accel_asr.checkpoint.state import State
from accel_asr.checkpoint.store import move_average_aside, move_damaged_aside
from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.sampling.batches import TrainingBatches
from accel_asr.data.sampling.loader import build_loader, largest_batch_bytes, shared_memory_warning, worker_count
from accel_asr.data.sampling.shapes import PaddedShapes
from accel_asr.data.sampling.worst_case import WorstCaseBatches
from accel_asr.engine import host, launcher, memory
from accel_asr.engine.devices import HALF_TYPES
from accel_asr.engine.ranks import Ranks
from accel_asr.engine.start import set_threads, start_engine
from accel_asr.engine.stop_monitor import StopMonitor, StopReason
from accel_asr.errors import EXIT_STOPPED, RunError, UserError
from accel_asr.inference.evaluator import Evaluator, Validator
from accel_asr.inference.text_warnings import garbled_text_warnings, wordless_set_warnings
from accel_asr.job.changes import flat_settings, updated
from accel_asr.job.source import JobSource, to_toml
from accel_asr.job.values import byte_count
from accel_asr.models.ineffective_keys import ineffective_key_warnings
from accel_asr.models.key_rules import LaunchFacts, RunFacts
from accel_asr.models.registry import decode_settings, family_of, resolve_job
from accel_asr.models.weights.tensors import cast_to_half, stored_tensors
from accel_asr.reporting.reporter import MainReporter, Reporter
from accel_asr.reporting.trackers import TrackerConfig, check_trackers
from accel_asr.run_dir import consent, status
from accel_asr.run_dir.indexes import read_index_names, write_index_names
from accel_asr.run_dir.layout import JOB_FILE, RunDir
from accel_asr.run_dir.metrics import truncate_metrics
from accel_asr.run_dir.startup import remove_leftovers, require_shared
from accel_asr.training import optimizer as optim
from accel_asr.training.batch_norm import RunningStatistics
from accel_asr.training.fault_monitor import FaultMonitor, streak, way_back
from accel_asr.training.finish.base_scores import validate_base
from accel_asr.training.finish.finishing import Finishing
from accel_asr.training.loop import Loop
from accel_asr.training.metric_accumulator import MetricAccumulator
from accel_asr.training.progress import TrainingProgress
from accel_asr.training.resume import state as resuming
from accel_asr.training.resume.reading_changes import revised_rows
from accel_asr.training.resume.scoring_changes import adopt_scoring
from accel_asr.training.resume.start_plan import StartPlan
from accel_asr.training.setup.compiling import Speed, batch_shapes
from accel_asr.training.setup.data import prepare_data, settled
from accel_asr.training.setup.device_use import DeviceUse
from accel_asr.training.setup.memory_probe import MemoryProbe
from accel_asr.training.setup.model import build_model
from accel_asr.training.setup.summary import Summary, best_so_far, start_fields
from accel_asr.training.step_results import StepResults
from accel_asr.utils import disk
from accel_asr.utils.text import format_count


@dataclass(frozen=True)
class StartFlags:
    """The flags of `train` and `resume` that are not part of the job."""

    base: Path | None = None
    exclude: Sequence[str] = ()
    allow_data_change: bool = False


class Training:
    """Building it checks everything and writes nothing, so a mistake leaves the run's folder as it was."""

    def __init__(
        self, opening: StartPlan, options: StartFlags, ranks: Ranks, stop_monitor: StopMonitor, stack: ExitStack
    ) -> None:
        if opening.checkpoint and not options.exclude:  # a kill may have come before the restart was saved
            options = replace(options, exclude=opening.record.restarts.get(opening.checkpoint.state.step, ()))
        self.opening, self.options, self.ranks, self.stop_monitor, self.stack = (
            opening,
            options,
            ranks,
            stop_monitor,
            stack,
        )
        self.job = job = resolve_job(JobSource(Path(JOB_FILE), text=opening.job_text))
        self.folder, self.family, self.reporter = RunDir(job.output_dir), family_of(job), Reporter()
        checkpoint = opening.checkpoint
        self.state = state = checkpoint.state.model_copy(deep=True) if checkpoint else State()
        require_shared(self.folder, ranks)
        ranks.on_main(lambda: check_trackers(job.log.trackers))
        set_threads(job.train)

        self.shape, warning = resuming.step_shape(job.train, state, opening.changed, ranks.world_size)
        self.warnings = [warning] if warning else []
        self.engine = start_engine(ranks, job.train, job.optim, self.shape.accumulate)
        stack.callback(self.engine.close)

        warm = (
            WarmStart(job.model, options.base, self.warnings.append) if job.model.init_from and not checkpoint else None
        )
        self.warnings += warm.option_warnings(self.family.weight_options, opening.record.given) if warm else []
        assets = checkpoint.assets if checkpoint else warm.kept_assets(self.family.asset_tensors) if warm else {}
        earlier_run = checkpoint.run if checkpoint else None
        self.indexer = Indexer(ranks, job.data, read_index_names(earlier_run) if earlier_run else ())
        self.data = prepare_data(job, self.family, self.indexer, ranks, assets, fit=checkpoint is None)
        if job.data.batch_seconds != "auto":  # a refusal should not wait for the model
            self._adopt_data()
        self.model = build_model(job, self.family, checkpoint or warm, options.base, options.exclude)
        state.excluded = ranks.on_main(lambda: self.model.exclusion(job, state.excluded))
        self.extremes, self.notes = WorstCaseBatches(self.data.train), list[str]()
        checkpoint_bytes = self.model.checkpoint_bytes(job.optim)
        self.saves_in_background = self._saves_in_background(checkpoint_bytes)
        save_copy_bytes = checkpoint_bytes if self.saves_in_background else 0
        trial = MemoryProbe(job, self.family, self.data, self.extremes, self.model, self.engine, save_copy_bytes)
        if job.data.batch_seconds == "auto":
            self._size_batches(trial)
        self._set_course()
        if job.data.batch_seconds != "auto" and job.train.try_batches and not self.progress.is_over(state):
            trial.require_fit()
        epoch_steps = math.ceil(state.epoch_batches / self.shape.batches)
        self.device_use = DeviceUse(self.job, self.engine, trial.step_bytes, epoch_steps)
        self.workers = worker_count(job.data, ranks.device, launcher.local_cores())
        self.batch_bytes = largest_batch_bytes(self.data.plan, self.family.sample_rate)
        self.warnings += ineffective_key_warnings(job, self.family, self._start(assets if warm else ()))
        self.warnings += self.device_use.warnings()
        self.warnings += filter(None, [shared_memory_warning(self.workers, self.batch_bytes)])
        self.speed = Speed(self.job, self.family, self.model.module, self.engine)
        self.notes += self.speed.choose(state, self.data, self.progress, "train.compile" in opening.changed)

    def _start(self, inherited_assets: Collection[str]) -> RunFacts:
        opening = self.opening
        return RunFacts(
            given=opening.changed if opening.checkpoint else opening.record.given,
            sets=[corpus.utterances for corpus in self.data.sets if isinstance(corpus.utterances, Rows)],
            inherited_assets=inherited_assets,
            launch=LaunchFacts(
                excludes_tensors=bool(self.model.excluded_names),
                steps=self.progress.schedule_length(self.state),
                ranks=self.ranks.world_size,
                device=self.engine.device.type,
            ),
        )

    def _adopt_data(self) -> None:
        allowed = self.options.allow_data_change
        revised = self.ranks.on_main(lambda: revised_rows(self.data, self.state))
        self.warnings += resuming.adopt_data(self.job, self.data, self.state, self.opening.changed, allowed, revised)

    def _saves_in_background(self, checkpoint_bytes: int) -> bool:
        if self.engine.sharded:
            return False
        fits = self.ranks.on_main(lambda: fits_a_host_copy(checkpoint_bytes))
        if not fits:
            size = decimal(checkpoint_bytes)
            self.notes.append(f"The host cannot spare {size} to save in the background, so saves pause training.")
        return fits

    def _size_batches(self, trial: MemoryProbe) -> None:
        seconds, why = trial.largest_budget(self.shape.batches)
        self.job = updated(self.job, "data", batch_seconds=seconds)
        self.data = self.data.replanned(self.job, self.family)
        self.notes.append(f"data.batch_seconds is {seconds:g}, {why}. A resume keeps it.")
        self._adopt_data()

    def _set_course(self) -> None:
        job, state, options = settled(self.job, self.data), self.state, self.options
        length = TrainingProgress(job.train, job.optim, job.checkpoint.metric, self.shape.batches).schedule_length(
            state
        )
        # Stored as a number, so that lengthening the run does not send it back into its warm-up.
        self.job = job = updated(job, "optim", warmup_steps=optim.warmup_length(job.optim, length))
        if job.train.log_every == "auto":
            self.job = job = updated(job, "train", log_every=min(max(length // 20, 1), 50))
        self.progress = TrainingProgress(job.train, job.optim, job.checkpoint.metric, self.shape.batches)
        if options.base and not (self.opening.checkpoint or job.model.init_from):
            raise UserError("--base has no effect: the run starts from no checkpoint.")
        if options.exclude:
            resuming.restart_ranking(state)
            if self.opening.checkpoint is None:
                raise UserError("--exclude has no effect: the run has no checkpoint yet.")
        checkpoint = self.opening.checkpoint
        earlier_run = (checkpoint and checkpoint.run) or self.folder
        self.warnings += adopt_scoring(job, self.family, self.data, self.progress, state, earlier_run)
        self.warnings += wordless_set_warnings(job, self.data.valid, self.data.test)
        self.warnings += garbled_text_warnings(job, self.data.sets)
        if self.progress.is_over(state):
            if options.exclude:
                raise UserError("--exclude would leave those parts untrained. Lengthen the run with --set.")
            state.validation_due |= bool(self.data.valid) and not state.scores
            if state.scores and not state.history:
                self.warnings.append(
                    "The run is over, so nothing is validated anew, and its result goes by the old scores. "
                    "Lengthen it with --set, or score it with `accel-asr evaluate`."
                )

    def run(self) -> int:
        """Returns the exit code."""
        self.ranks.on_main(lambda: remove_leftovers(self.folder))
        self.stop_monitor.arm(self.ranks, self.folder.stop_file, self.job.train)
        self.ranks.on_main(self._begin)
        try:
            stop = self._train() or self._finish()
        except BaseException as error:
            if self.ranks.is_main:
                self.reporter.note(f"Error: {error}")
                with contextlib.suppress(OSError):
                    status.set_status(self.folder, "failed", max(self.folder.checkpoint_steps(), default=0), str(error))
            raise
        finally:
            self.reporter.close()
        self.ranks.on_main(lambda: self._end(stop))
        return EXIT_STOPPED if stop else 0

    def _begin(self) -> None:
        folder, opening, state = self.folder, self.opening, self.state
        restarts = opening.record.restarts | ({state.step: list(self.options.exclude)} if self.options.exclude else {})
        now = {"status": "running", "step": state.step, "reason": "", "restarts": restarts}
        status.write_record(folder, opening.record.model_copy(update=now))
        disk.write_file(folder.job_file, to_toml(self.job).encode())
        if opening.is_branch and opening.checkpoint:
            branch_from(opening.checkpoint, folder)
        write_index_names(folder, self.indexer.opened_names)
        self._keep_base()

        goes_on = not self.progress.is_over(state)
        # The test scores of a finished run stay when it is lengthened. Those of a last step are about to be redone.
        kept = {"start", "average", "test"} if goes_on and opening.record.step == state.step else {"start"}
        lines = truncate_metrics(folder, state.metrics_lines, kept)
        best, used = partial(best_so_far, state, self.job.checkpoint.metric), partial(memory.used, self.engine.device)
        trackers = TrackerConfig(self.job.log.trackers, state.step, flat_settings(self.job))
        self.reporter = reporter = MainReporter(folder, lines, best, used, trackers)
        for path, fault in opening.damaged.items():
            moved = (
                "" if opening.is_branch else f" That checkpoint was set aside as {move_damaged_aside(folder, path)}."
            )
            reporter.warn(f"{fault}{moved} The run goes on from step {state.step}.")
        if opening.record.step > state.step and not opening.damaged:
            reporter.warn(f"The checkpoint of step {opening.record.step} is gone. The run goes on from {state.step}.")
        if goes_on and (retired := move_average_aside(folder, state.step)):
            reporter.say(retired)
        Summary(
            self.job, self.family, self.data, self.model, self.engine, self.progress, state, self.device_use
        ).report(reporter)
        for note in self.notes:
            reporter.say(note)
        if advice := self.device_use.advice():
            reporter.say(f"Advice: {advice}")
        for warning in self.warnings:
            reporter.warn(warning)
        self.stop_monitor.announce = reporter.announce

    def _keep_base(self) -> None:
        checkpoint, names, own = self.opening.checkpoint, self.model.base_names, self.folder.base
        if names and (checkpoint is None or base.locate_base(checkpoint, self.options.base) != own):
            size = byte_count(self.job.checkpoint.max_shard_size)
            base.write_base(self.folder, stored_tensors(self.model.module), names, size)

    def _train(self) -> StopReason:
        engine, module, state = self.engine, self.model.module, self.state
        lacks_base_scores = state.ranked_after and self.job.train.valid_at_start and not state.first_scores
        if lacks_base_scores and self.data.valid and not self.progress.is_over(state):
            ranking_set = next(iter(self.data.valid.values()))
            state.first_scores = validate_base(self.job, self.family, ranking_set, self.ranks, self.reporter)
        if engine.frozen_type is not None:  # no checkpoint holds them, so nothing is lost
            cast_to_half(module, set(self.model.excluded_names), engine.frozen_type)
        if engine.device.type == "cpu":
            host.reuse_freed_memory()
        engine.place(module)
        optimizer = optim.build_optimizer(module, self.job.optim)
        engine.prepare(module, optimizer, self.family.blocks(module), self.family.skips_parameters)
        engine.load_optimizer_state(self.model.optimizer_state)
        # An open file would hold its disk space after the checkpoint is pruned.
        self.model = replace(self.model, optimizer_state={})
        if state.loss_scale is not None:
            engine.restore_loss_scale(state.loss_scale)
        shapes = batch_shapes(self.job, self.family, self.data.plan, engine.device)
        loop = self._loop(shapes)
        fields = start_fields(engine, state, self.progress) | self.device_use.fields()
        if engine.compiles and not self.progress.is_over(state):
            fields["compile_seconds"] = self.speed.warm_up(self.extremes.cases(self.data.plan), shapes)
        self.reporter.event("start", state.step, fields)
        self.stop_monitor.agree()  # the clock for stalls starts here
        with contextlib.closing(loop.saver):
            stop = loop.run()
        self.reporter.end_display()
        return stop

    def _loop(self, shapes: PaddedShapes | None) -> Loop:
        job, engine, data, state, reporter = self.job, self.engine, self.data, self.state, self.reporter
        start = (self.shape, state.epoch, state.position)
        batches = TrainingBatches(data.train, self.family, job.seed, shapes)
        loader = build_loader(
            batches, lambda: data.plan.batches_for_rank(*start), self.workers, engine.device, self.batch_bytes
        )
        template = CheckpointTemplate(self.model.saved_names, to_toml(job), data.assets)
        saver = Saver(self._saver_config(), template, engine, reporter, self.stop_monitor)
        decode = decode_settings(job.decode, self.family, validating=True)
        half_type = HALF_TYPES.get(engine.precision)
        evaluator = Evaluator(self.family, job.data, decode, self.ranks, half_type=half_type, in_training=True)
        test_evaluator = replace(evaluator, decode=decode_settings(job.decode, self.family))
        limits = job.data.max_unreadable, job.train.max_skipped_steps
        totals = MetricAccumulator(self.family.metrics, self.ranks)
        faults = FaultMonitor(self.ranks, data.train, data.plan.utterances, reporter, *limits)
        return Loop(
            seed=job.seed,
            state=state,
            progress=self.progress,
            plan=data.plan,
            engine=engine,
            loader=engine.accelerator.prepare_data_loader(loader),
            totals=totals,
            faults=faults,
            results=StepResults(state, totals, faults),
            statistics=RunningStatistics(self.model.module, engine.accelerator.gather),
            validator=Validator(evaluator, engine, data.valid, reporter, test_evaluator, data.test),
            saver=saver,
            reporter=reporter,
            stop_monitor=self.stop_monitor,
        )

    def _saver_config(self) -> SaverConfig:
        config = SaverConfig(self.folder, self.job.checkpoint, self.saves_in_background)
        if self.opening.checkpoint is None:
            return config
        saved = self.opening.checkpoint.state
        has_other_audio = bool(saved.audio) and self.state.audio != saved.audio
        # A restart or a change of data is saved at once, so that the next resume does not need its flag again.
        needs_save = bool(self.options.exclude) or self.state.data != saved.data or has_other_audio
        return replace(config, resumed_step=self.state.step, save_after_first_step=needs_save)

    def _finish(self) -> StopReason:
        if self.state.skipped_in_a_row:
            self._refuse_ruined_weights()
        if self.progress.steps_left(self.state):
            patience = format_count(self.job.train.patience, "validation")
            self.reporter.say(f"Ending early: no gain in {self.job.checkpoint.metric} for {patience} (train.patience).")
        del self.model, self.speed
        self.engine.release()
        # As in the loop, the time limit does not cut short a start that has done nothing else.
        took_steps = self.opening.checkpoint is None or self.state.step > self.opening.checkpoint.state.step
        bearable = StopReason.NO if took_steps else StopReason.MAX_HOURS
        parts = self.job, self.family, self.data, self.state.step, self.ranks, self.stop_monitor, self.reporter
        return Finishing(*parts, bearable).run()

    def _refuse_ruined_weights(self) -> None:
        names = [name for name, parameter in self.model.module.named_parameters() if parameter.requires_grad]
        if sum(not tensor.isfinite().all() for _, tensor in self.engine.weights(names)):
            advice = way_back(self.state.step, self.state.skipped_in_a_row)
            raise RunError(f"{streak(self.state)} Nor are the weights. {advice}")

    def _end(self, stop: StopReason) -> None:
        step, run = self.state.step, shlex.quote(str(self.folder.path))
        self.reporter.sync()
        why = str(stop) if stop else "train.patience" if self.progress.steps_left(self.state) else ""
        status.set_status(self.folder, "stopped" if stop else "finished", step, why)
        if stop:
            command = f"{launcher.command()} {consent.resume_command(self.folder.path, flat_settings(self.job))}"
            where = f"and saved at step {step}" if step else "before the first step"
            self.reporter.say(f"Stopped by {stop} {where}. To continue:\n  {command}")
            if launcher.launched():
                self.reporter.say("The launcher will now call this stop a failure. Nothing is wrong.")
        else:
            transcribe = consent.transcribe_command(self.folder.path, flat_settings(self.job))
            commands = f"  {transcribe}\n  accel-asr report {run} -o report.html"
            self.reporter.say(f"Finished at step {step}. To use the model, and to see its errors:\n{commands}")
