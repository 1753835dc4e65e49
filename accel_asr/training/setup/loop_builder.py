"""Hands the model to the engine, and builds the loop's remaining parts: its loader, validator and saver."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from accel_asr.checkpoint.saver import CheckpointTemplate, Saver, SaverConfig
from accel_asr.data.sampling.batches import Batch, TrainingBatches
from accel_asr.data.sampling.loader import build_loader, largest_batch_bytes, worker_count
from accel_asr.data.sampling.shapes import PaddedShapes
from accel_asr.engine import host, launcher
from accel_asr.engine.devices import HALF_TYPES
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.inference.evaluator import Evaluator
from accel_asr.job.source import to_toml
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.resolution import decode_settings
from accel_asr.reporting.reporter import Reporter
from accel_asr.training.batch_norm import RunningStatistics
from accel_asr.training.fault_monitor import FaultLimits, FaultMonitor
from accel_asr.training.loop import Loop
from accel_asr.training.metric_accumulator import MetricAccumulator
from accel_asr.training.optimizer import build_optimizer
from accel_asr.training.setup.model import BuiltModel
from accel_asr.training.setup.prepare import PreparedRun
from accel_asr.training.step_results import StepResults
from accel_asr.training.validator import Validator


def load_into_engine(run: PreparedRun, model: BuiltModel) -> None:
    """Moves the model to the device, gives it an optimizer, and lets the engine wrap or shard both."""
    engine = run.engine
    module = model.module
    if engine.device.type == "cpu":
        host.reuse_freed_memory()
    engine.place(module)
    optimizer = build_optimizer(module, run.plan.job.optim)
    engine.prepare(module, optimizer, run.family.blocks(module), run.family.skips_parameters)
    engine.load_optimizer_state(model.take_optimizer_state())
    if run.state.loss_scale is not None:
        engine.restore_loss_scale(run.state.loss_scale)


def build_loop(
    run: PreparedRun, model: BuiltModel, shapes: PaddedShapes | None, reporter: Reporter, stop_monitor: StopMonitor
) -> Loop:
    """Returns the loop. `shapes` are those that micro-batches are padded to, if any."""
    job = run.plan.job
    engine = run.engine
    accumulator = MetricAccumulator(run.family.metrics, engine.ranks)
    limits = FaultLimits(job.data.max_unreadable, job.train.max_skipped_steps, run.data.batch_plan.utterances)
    faults = FaultMonitor(engine.ranks, run.data.train, reporter, limits)
    template = CheckpointTemplate(model.saved_names, to_toml(job), run.data.assets)
    return Loop(
        seed=job.seed,
        state=run.state,
        progress=run.plan.progress,
        batch_plan=run.data.batch_plan,
        engine=engine,
        loader=_build_training_loader(run, shapes),
        accumulator=accumulator,
        faults=faults,
        results=StepResults(run.state, accumulator, faults),
        batch_norm=RunningStatistics(model.module, engine.accelerator.gather),
        validator=_build_validator(run, reporter),
        saver=Saver(_saver_config(run), template, engine, reporter, stop_monitor),
        reporter=reporter,
        stop_monitor=stop_monitor,
    )


def _build_training_loader(run: PreparedRun, shapes: PaddedShapes | None) -> Iterable[Batch]:
    """Returns a loader that starts where the checkpoint left off, and gives each rank its share of the micro-batches.

    If a step has too few for all ranks, it is filled up with fillers: copies whose loss counts for nothing.
    """
    job = run.plan.job
    batch_plan = run.data.batch_plan
    device = run.engine.device
    # Only a GPU takes the effects off the loader. A CPU would do the same work in either place.
    device_waves = run.family.padded_waves if isinstance(run.family, BuiltinFamily) and device.type == "cuda" else None
    loader = build_loader(
        TrainingBatches(run.data.train, run.family, job.seed, shapes, run.data.augmenter, device_waves),
        partial(batch_plan.batches_with_fillers, run.plan.step_shape, run.state.epoch, run.state.position),
        worker_count(job.data, device, launcher.local_cores()),
        device,
        largest_batch_bytes(batch_plan, run.family.sample_rate),
    )
    return run.engine.accelerator.prepare_data_loader(loader)


def _build_validator(run: PreparedRun, reporter: Reporter) -> Validator:
    job = run.plan.job
    valid_evaluator = Evaluator(
        family=run.family,
        data=job.data,
        decode=decode_settings(job.decode, run.family, validating=True),
        ranks=run.engine.ranks,
        half_type=HALF_TYPES.get(run.engine.precision),
        in_training=True,
    )
    test_evaluator = replace(valid_evaluator, decode=decode_settings(job.decode, run.family))
    return Validator(run.engine, reporter, valid_evaluator, run.data.valid, test_evaluator, run.data.test)


def _saver_config(run: PreparedRun) -> SaverConfig:
    config = SaverConfig(run.run_dir, run.plan.job.checkpoint, run.saves_in_background)
    if run.start.checkpoint is None:
        return config
    saved = run.start.checkpoint.state
    # `data` and `audio` hold digests of each set's rows and audio. An older checkpoint may have none of the audio.
    has_other_data = run.state.data != saved.data or (bool(saved.audio) and run.state.audio != saved.audio)
    # After `--exclude` or a change of data, the first step is saved, so that the next resume needs no flag again.
    needs_save = bool(run.flags.exclude) or has_other_data
    return replace(config, resumed_step=run.state.step, save_after_first_step=needs_save)
