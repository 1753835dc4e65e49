"""Decides what `train` or `resume` will do: which job it trains, in which folder, and from which checkpoint.

A job is a run's settings, and a session is one launch of `train` or `resume`. There are three outcomes. A new run
starts in a free folder. A run continues in its own folder. A branch copies a checkpoint into a new folder, and
continues there. `resume --set output_dir=NEW` asks for a branch.

Only the main rank runs this code. It locks the folder, and writes nothing else.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel_asr.checkpoint.folder import Checkpoint, is_checkpoint
from accel_asr.checkpoint.state import DamagedError
from accel_asr.checkpoint.store import find_newest_valid
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.job.changes import differences, flat_settings, replace_keys
from accel_asr.job.placeholder import DEVICE
from accel_asr.job.schema import RESOLVED_AT_FIRST_LAUNCH
from accel_asr.job.source import JobSource, parse_override, to_toml
from accel_asr.job.values import job_path
from accel_asr.models.resolution import resolve_job
from accel_asr.run_dir import consent, outputs, stored_job
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.lock import hold_lock
from accel_asr.run_dir.startup import refuse_linked_logs
from accel_asr.run_dir.status import RunRecord, read_record

_DATA_PATH_KEYS = ("train", "valid", "test", "audio_root")  # the keys of [data] that say where the data is


@dataclass(frozen=True)
class StartFlags:
    """The flags of `train` and `resume` that are not keys of the job."""

    base: Path | None = None  # the new place of the frozen tensors that the checkpoint leaves out, if they have moved
    # Name patterns of tensors that this resume resets to their initial values. It is unrelated to `checkpoint.exclude`.
    exclude: Sequence[str] = ()
    allow_data_change: bool = False


@dataclass(frozen=True)
class StartPlan:
    """The main rank's decision, which is sent to the other ranks."""

    job: Job  # validated, with all overrides applied; its `output_dir` is the folder to train in
    record: RunRecord  # the run's status before this session, and the job that the run began with
    checkpoint: Checkpoint | None = None  # None if training starts at the first step
    changed_keys: list[str] = field(default_factory=list)  # the keys that differ from the checkpoint's job
    damaged: dict[Path, str] = field(default_factory=dict)  # newer checkpoints that were skipped, and their faults
    is_finished: bool = False  # whether the run has ended, and no override gives it more to do
    is_branch: bool = False

    # A job's class is created at run time for its family, so it cannot be pickled. It travels as TOML instead.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "job": (RunDir(self.job.output_dir).job_file, to_toml(self.job))}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        path, text = fields["job"]
        vars(self).update(fields, job=resolve_job(JobSource(path, text=text)))


def plan_train(job: Job, user_keys: Sequence[str], device: str, cleanup: ExitStack) -> StartPlan:
    """Plans `train`: a new run, or the continuation of the run that this same job began.

    `user_keys` are the keys that the job's file or `--set` gives. The folder stays locked until `cleanup` closes.
    """
    run = RunDir(job.output_dir)
    cleanup.enter_context(hold_lock(run))
    record = read_record(run)
    new_run = StartPlan(job, RunRecord(began_with=to_toml(job), given=list(user_keys)))
    if record is None:  # no run has begun in this folder, or its record is lost
        or_resume = f", or run: {_resume_command(job)}" if run.checkpoint_steps() else "."
        outputs.claim_run_folder(run, f"Choose another output_dir{or_resume}")
        return new_run
    if record.status == "failed" and record.step == 0 and not run.checkpoint_steps():
        return new_run  # the run failed before its first checkpoint, so there is nothing to lose

    try:
        first_job = stored_job.read_job_for_comparison(run.record_file, record.began_with, job)
        latest_job = stored_job.read_job_for_comparison(run.job_file, _replacement_job_text(run, record, None), job)
    except stored_job.DifferentCodeError as error:
        raise UserError(f"{run} holds a run that began with another job. {error} Choose another output_dir.") from None
    _require_same_job(job, first_job, latest_job, [*user_keys, *record.given])

    # A stored job may run code, such as that in `model.code_dir`, only if an override allows it. The user has named
    # this job themselves, so those overrides are supplied for them.
    overrides = [*consent.overrides(flat_settings(job)), f"{DEVICE}={device}"]
    return _plan_continuation(run, record, None, overrides, _data_paths_to_use(job, first_job, latest_job))


def plan_resume(path: Path, overrides: Sequence[str], cleanup: ExitStack) -> StartPlan:
    """Plans `resume --ckpt PATH`, where the path is a checkpoint or a run. `overrides` are the values of `--set`."""
    named_checkpoint = _open_named_checkpoint(path)
    run = named_checkpoint.run if named_checkpoint else RunDir(path)
    output_dir = _output_dir_override(overrides)
    if output_dir is not None and (run is None or output_dir.resolve() != run.path.resolve()):
        return _plan_branch(named_checkpoint, run, RunDir(output_dir), overrides, cleanup)
    if run is None:  # the checkpoint was copied out of its run
        raise UserError(f"{path} lies in no run's folder. Give it one with --set output_dir=NEW.")
    cleanup.enter_context(hold_lock(run))
    return _plan_continuation(run, read_record(run), named_checkpoint, overrides, data_paths={})


def _require_same_job(job: Job, first_job: Job, latest_job: Job, user_keys: Sequence[str]) -> None:
    """Raises unless `job` matches the job that the run began with, or that job as later resumes have changed it."""
    changes = stored_job.changes_in_user_keys(first_job, job, user_keys)
    # In the latest job, each "auto" has been resolved to a value. So a key that is "auto" in `job` is not compared.
    settings = flat_settings(job)
    explicit_keys = [key for key in user_keys if key not in RESOLVED_AT_FIRST_LAUNCH or settings[key] != "auto"]
    if changes and stored_job.changes_in_user_keys(latest_job, job, explicit_keys):
        raise UserError(
            f"{job.output_dir} holds a run that began with another job: {', '.join(changes)}. Choose another "
            f"output_dir, or continue that run with: {_resume_command(job)} --set KEY=VALUE"
        )


def _data_paths_to_use(job: Job, first_job: Job, latest_job: Job) -> dict[str, Any]:
    """Returns the data paths of `job` that replace the stored ones, so that a copied project reads its own data.

    The exception is a path that a resume has changed with `--set`. `job` may still name the old path, and must not
    undo that change. `first_job` is the job that the run began with, and `latest_job` has the overrides of all resumes.
    """
    set_by_a_resume = differences(first_job, latest_job).keys() & differences(latest_job, job).keys()
    return {key: getattr(job.data, key) for key in _DATA_PATH_KEYS if f"data.{key}" not in set_by_a_resume}


def _plan_continuation(
    run: RunDir,
    record: RunRecord | None,
    named_checkpoint: Checkpoint | None,
    overrides: Sequence[str],
    data_paths: Mapping[str, Any],
) -> StartPlan:
    """Continues a run in its own folder, from the named checkpoint or else from the newest valid one."""
    refuse_linked_logs(run)
    if named_checkpoint is None:
        checkpoint, damaged = _find_newest_checkpoint(run)
    else:
        checkpoint = named_checkpoint
        damaged = _require_no_newer_checkpoint(run, named_checkpoint)
    stored = replace_keys(_read_run_job(run, record, checkpoint, overrides), "data", **data_paths)
    job = stored_job.with_overrides(stored, run.job_file, overrides)
    changed_keys = _find_changed_keys(checkpoint, job, overrides)
    record = record or _new_record(stored)

    has_ended = record.status == "finished" and (checkpoint is None or checkpoint.state.step == record.step)
    # An override of any key but the device may give the run more to do, so it gets a session.
    is_finished = has_ended and differences(stored, job).keys() <= {DEVICE}
    if checkpoint is None and record.step > 0 and not is_finished:
        raise UserError(
            f"{run} had reached step {record.step}, but its checkpoints are gone from {run.checkpoints}. "
            "Put them back, or start again with another output_dir."
        )
    return StartPlan(job, record, checkpoint, changed_keys, damaged, is_finished)


def _plan_branch(
    named_checkpoint: Checkpoint | None,
    old_run: RunDir | None,
    new_run: RunDir,
    overrides: Sequence[str],
    cleanup: ExitStack,
) -> StartPlan:
    """Continues in a new folder, from the named checkpoint or else from the old run's newest valid one."""
    checkpoint = named_checkpoint
    damaged: dict[Path, str] = {}
    if named_checkpoint is None and old_run is not None:
        checkpoint, damaged = _find_newest_checkpoint(old_run)
    if checkpoint is None:
        raise UserError(f"{old_run} has no checkpoint to branch off from.")
    cleanup.enter_context(hold_lock(new_run))

    # If the user named a run, its latest job is continued. If they named a checkpoint, the job in that checkpoint is.
    if named_checkpoint is None and old_run is not None:
        stored = _read_run_job(old_run, None, checkpoint, overrides)
    else:
        stored = stored_job.read_stored_job(checkpoint.job_file, None, old_run, overrides)
    job = stored_job.with_overrides(stored, checkpoint.job_file, overrides)
    changed_keys = _find_changed_keys(checkpoint, job, overrides)
    if not _is_interrupted_branch(new_run, job):
        outputs.claim_run_folder(new_run, "Branch into a new folder, or resume that one without --set output_dir.")
    return StartPlan(job, _new_record(job), checkpoint, changed_keys, damaged, is_branch=True)


def _is_interrupted_branch(run: RunDir, job: Job) -> bool:
    """Returns whether this same command made the folder, and was killed before it had copied a checkpoint."""
    record = read_record(run)
    if record is None:
        return False
    return record.status == "running" and record.began_with == to_toml(job) and not run.checkpoint_steps()


def _open_named_checkpoint(path: Path) -> Checkpoint | None:
    """Returns the verified checkpoint at `path`, or None if the path is a whole run."""
    if not is_checkpoint(path):
        if RunDir(path).is_run():
            return None
        problem = "is neither a checkpoint nor a run" if path.exists() else "does not exist"
        raise UserError(f"--ckpt: {path} {problem}. Give a run's folder, or one like RUN/checkpoints/step-00001200.")
    try:
        checkpoint = Checkpoint.open(path.resolve() if path.is_symlink() else path)
        if checkpoint.state.averaged:
            raise UserError(
                f"{path} is an average, which has no optimizer to resume. Start from it with model.init_from."
            )
        return checkpoint.verify(optimizer=True)
    except DamagedError as error:
        raise DamagedError(f"{error} Give the run's folder to resume from its newest valid checkpoint.") from None


def _find_newest_checkpoint(run: RunDir) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Returns the newest valid checkpoint, and the faults of any newer ones. It raises if all are damaged."""
    checkpoint, damaged = find_newest_valid(run)
    if damaged and checkpoint is None:
        faults = "\n  ".join([f"Every checkpoint of {run} is damaged:", *damaged.values()])
        raise DamagedError(f"{faults}\nRestore one from a copy, or start again with another output_dir.")
    return checkpoint, damaged


def _require_no_newer_checkpoint(run: RunDir, checkpoint: Checkpoint) -> dict[Path, str]:
    """Raises if the run has a newer valid checkpoint. Returns the faults of the newer damaged ones."""
    newer, damaged = find_newest_valid(run, after_step=checkpoint.state.step)
    if newer is not None:
        raise UserError(
            f"{checkpoint.path} is older than {newer.path.name}, which resuming it here would destroy. "
            "Branch off with --set output_dir=NEW, or give the run's folder to resume the newest."
        )
    return damaged


def _read_run_job(
    run: RunDir, record: RunRecord | None, checkpoint: Checkpoint | None, overrides: Sequence[str]
) -> Job:
    """Returns the run's own job. It holds the overrides of earlier resumes, even of those that saved no checkpoint."""
    return stored_job.read_stored_job(run.job_file, _replacement_job_text(run, record, checkpoint), run, overrides)


def _replacement_job_text(run: RunDir, record: RunRecord | None, checkpoint: Checkpoint | None) -> str | None:
    """Returns a copy of the job for a run that has lost its job file, and None for a run that has the file."""
    if run.job_file.exists():
        return None
    if checkpoint is not None:
        return checkpoint.job_text
    return record.began_with if record else None


def _find_changed_keys(checkpoint: Checkpoint | None, job: Job, overrides: Sequence[str]) -> list[str]:
    """Returns the keys in which `job` differs from the checkpoint's. It raises for a key that may not change."""
    if checkpoint is None:
        return []
    saved_job = stored_job.read_job_for_comparison(checkpoint.job_file, None, job)
    # Paths are compared relative to `output_dir`, which differs for a branch. So for the comparison, the job is given
    # the folder of the checkpoint's run.
    checkpoint_folder = checkpoint.run.path if checkpoint.run else saved_job.output_dir
    job_in_place = job.model_copy(update={"output_dir": checkpoint_folder})
    stored_job.refuse_fixed_changes(saved_job, job_in_place, checkpoint.path)
    changed_keys = list(differences(saved_job, job_in_place))
    # `train.accumulate` counts per rank, so on another number of ranks even its old value means a new step size.
    # Giving it with `--set` therefore always counts as a change.
    if "train.accumulate" in dict(map(parse_override, overrides)):
        changed_keys.append("train.accumulate")
    return changed_keys


def _output_dir_override(overrides: Sequence[str]) -> Path | None:
    value = dict(map(parse_override, overrides)).get("output_dir")
    if value is None:
        return None
    try:
        return job_path(value, None)
    except ValueError as error:
        raise UserError(f"--set: output_dir {error}.") from None


def _new_record(job: Job) -> RunRecord:
    """Returns a record for a branch, or for a run that has lost its own.

    It is not known which keys the user wrote, so all of them count as the user's.
    """
    return RunRecord(began_with=to_toml(job), given=list(flat_settings(job)))


def _resume_command(job: Job) -> str:
    return f"accel-asr {consent.resume_command(job.output_dir, flat_settings(job))}"
