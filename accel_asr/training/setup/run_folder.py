"""Writes a session's first files into the run's folder, and opens its log. Only the main rank runs this."""

from functools import partial
from pathlib import Path

from accel_asr.checkpoint import base
from accel_asr.checkpoint.branching import branch_from
from accel_asr.checkpoint.ranking import best_first
from accel_asr.checkpoint.shards import MODEL, write_shards
from accel_asr.checkpoint.state import State
from accel_asr.checkpoint.store import move_average_aside, move_damaged_aside
from accel_asr.engine import memory
from accel_asr.job.changes import flat_settings
from accel_asr.job.source import to_toml
from accel_asr.job.values import byte_count
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.reporting.reporter import BestScore, MainReporter, Reporter
from accel_asr.reporting.trackers import TrackerConfig
from accel_asr.run_dir import status
from accel_asr.run_dir.indexes import write_index_names
from accel_asr.run_dir.metrics import truncate_metrics
from accel_asr.training.setup.model import TensorsToStore
from accel_asr.training.setup.prepare import PreparedRun
from accel_asr.utils import disk


def write_run_files(run: PreparedRun, stored: TensorsToStore) -> None:
    """Marks the run as running, and stores its job, its index names and the tensors that checkpoints do not hold."""
    start = run.start
    # `resume --exclude` resets tensors to their initial values. Its patterns are recorded by step, so that the next
    # resume repeats the reset if this session is killed before it saves.
    restarts = dict(start.record.restarts)
    if run.flags.exclude:
        restarts[run.state.step] = list(run.flags.exclude)
    running = {"status": "running", "step": run.state.step, "reason": "", "restarts": restarts}
    status.write_record(run.run_dir, start.record.model_copy(update=running))
    disk.write_file(run.run_dir.job_file, to_toml(run.plan.job).encode())
    if start.is_branch and start.checkpoint is not None:
        branch_from(start.checkpoint, run.run_dir)
    write_index_names(run.run_dir, run.index_names)  # so that a resume reads the same cached manifest indexes
    max_shard_bytes = byte_count(run.plan.job.checkpoint.max_shard_size)
    if stored.base and not _loaded_base_from_own_folder(run):
        _write_tensors(run.run_dir.base, stored.base, max_shard_bytes)
    if stored.first_weights:
        _write_tensors(run.run_dir.first_weights, stored.first_weights, max_shard_bytes)


def _loaded_base_from_own_folder(run: PreparedRun) -> bool:
    checkpoint = run.start.checkpoint
    return checkpoint is not None and base.locate_base(checkpoint, run.flags.base) == run.run_dir.base


def _write_tensors(target: Path, tensors: LazyTensors, max_shard_bytes: int) -> None:
    with disk.new_folder(target, replace=True) as folder:
        write_shards(folder, MODEL, tensors.entries.items(), max_shard_bytes)


def open_reporter(run: PreparedRun) -> MainReporter:
    """Removes the metrics that were logged after the checkpoint, which this session logs again, and opens the logs."""
    job = run.plan.job
    state = run.state
    kept_events = {"start"}  # the kinds of line that stay even if they were logged after the checkpoint
    # A run writes its "average" and "test" lines after its last checkpoint. If a finished run has been lengthened, they
    # stay, as the record of that earlier end. Any other run has no such lines, or is about to write them again.
    if run.start.record.step == state.step and not run.plan.progress.is_over(state):
        kept_events |= {"average", "test"}
    line_count = truncate_metrics(run.run_dir, state.metrics_lines, kept_events)
    return MainReporter(
        run.run_dir,
        line_count,
        partial(_best_score, state, job.checkpoint.metric),
        partial(memory.used_bytes, run.engine.device),
        TrackerConfig(job.log.trackers, state.step, flat_settings(job)),
    )


def _best_score(state: State, metric: str) -> BestScore | None:
    best_steps = best_first(state.history, metric)
    for validation in state.history:
        if best_steps and validation.step == best_steps[0]:
            # A step in `best_steps` has a score, so the `or 0.0` only satisfies the type checker.
            return BestScore(validation.step, metric, validation.scores[metric] or 0.0)
    return None


def set_aside_outdated_files(run: PreparedRun, reporter: Reporter) -> None:
    """Moves aside any damaged checkpoints, and an average that further training will outdate. It tells the user."""
    start = run.start
    step = run.state.step
    for path, fault in start.damaged.items():
        moved = ""
        if not start.is_branch:  # a branch continues in a new folder, and leaves the run that it came from untouched
            moved = f" That checkpoint was set aside as {move_damaged_aside(run.run_dir, path)}."
        reporter.warn(f"{fault}{moved} The run goes on from step {step}.")
    if start.record.step > step and not start.damaged:  # run.json names a newer checkpoint than any that was found
        reporter.warn(f"The checkpoint of step {start.record.step} is gone. The run goes on from {step}.")
    if not run.plan.progress.is_over(run.state) and (message := move_average_aside(run.run_dir, step)):
        reporter.say(message)
