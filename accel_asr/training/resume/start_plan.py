"""What `train` and `resume` will do: which job, in which folder, from which checkpoint. The main rank decides."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel_asr.checkpoint.folder import Checkpoint, is_checkpoint
from accel_asr.checkpoint.state import DamagedError
from accel_asr.checkpoint.store import find_newest_valid
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.job.changes import differences, flat_settings, updated
from accel_asr.job.placeholder import DEVICE
from accel_asr.job.schema import RESOLVED_AT_FIRST_START
from accel_asr.job.source import JobSource, parse_override, to_toml
from accel_asr.job.values import job_path
from accel_asr.run_dir import consent, outputs, stored_job
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.lock import hold_lock
from accel_asr.run_dir.startup import refuse_linked_logs
from accel_asr.run_dir.status import RunRecord, read_record

_DATA_PATHS = ("train", "valid", "test", "audio_root")


@dataclass(frozen=True)
class StartPlan:
    """Plain values, since it travels to the other ranks."""

    job_text: str
    record: RunRecord
    checkpoint: Checkpoint | None = None
    changed: list[str] = field(default_factory=list)  # keys that differ from the checkpoint's job
    damaged: dict[Path, str] = field(default_factory=dict)  # newer checkpoints that were passed over
    finished: bool = False
    is_branch: bool = False


def open_job(job: Job, source: JobSource, device: str, stack: ExitStack) -> StartPlan:
    folder = RunDir(job.output_dir)
    stack.enter_context(hold_lock(folder))
    record, resume = read_record(folder), f"accel-asr {consent.resume_command(folder.path, flat_settings(job))}"
    new = StartPlan(to_toml(job), RunRecord(began_with=to_toml(job), given=source.given))
    if record is None:
        or_resume = f", or run: {resume}" if folder.checkpoint_steps() else "."
        outputs.claim_run_folder(folder, f"Choose another output_dir{or_resume}")
        return new
    if record.status == "failed" and record.step == 0 and not folder.checkpoint_steps():
        return new  # it failed before its first checkpoint, so there is nothing to lose

    try:
        first = stored_job.read_job_for_comparison(folder.record_file, record.began_with, job)
        current = stored_job.read_job_for_comparison(folder.job_file, _text_of_lost_job(folder, record, None), job)
    except stored_job.DifferentCodeError as error:
        raise UserError(
            f"{folder.path} holds a run that began with another job. {error} Choose another output_dir."
        ) from None
    given = [*source.given, *record.given]
    given_now = [name for name in given if name not in RESOLVED_AT_FIRST_START or flat_settings(job)[name] != "auto"]
    if (changes := stored_job.changes_in_user_keys(first, job, given)) and stored_job.changes_in_user_keys(
        current, job, given_now
    ):
        raise UserError(
            f"{folder.path} holds a run that began with another job: {', '.join(changes)}. Choose another "
            f"output_dir, or continue that run with: {resume} --set KEY=VALUE"
        )
    # In a copied project the job names the copied data. Only what a resume has pointed elsewhere stays so.
    elsewhere = differences(first, current).keys() & differences(current, job).keys()
    paths = {name: getattr(job.data, name) for name in _DATA_PATHS if f"data.{name}" not in elsewhere}
    # The user has named this job, which allows what it runs.
    return _continue(folder, record, None, [*consent.overrides(flat_settings(job)), f"{DEVICE}={device}"], paths)


def open_checkpoint(path: Path, overrides: Sequence[str], stack: ExitStack) -> StartPlan:
    named = _named_checkpoint(path)
    run = named.run if named else RunDir(path)
    target = _output_dir(overrides)
    if target is not None and (run is None or target.resolve() != run.path.resolve()):
        return _branch(named, run, RunDir(target), overrides, stack)
    if run is None:
        raise UserError(f"{path} lies in no run's folder. Give it one with --set output_dir=NEW.")
    stack.enter_context(hold_lock(run))
    return _continue(run, read_record(run), named, overrides, {})


def _named_checkpoint(path: Path) -> Checkpoint | None:
    """None for a run."""
    if not is_checkpoint(path):
        if not RunDir(path).is_run():
            fault = "is neither a checkpoint nor a run" if path.exists() else "does not exist"
            raise UserError(f"--ckpt: {path} {fault}. Give a run's folder, or one like RUN/checkpoints/step-00001200.")
        return None
    try:
        checkpoint = Checkpoint.open(path.resolve() if path.is_symlink() else path)
        if checkpoint.state.averaged:
            raise UserError(
                f"{path} is an average, which has no optimizer to resume. Start from it with model.init_from."
            )
        return checkpoint.verify(optimizer=True)
    except DamagedError as error:
        raise DamagedError(f"{error} Give the run's folder to resume from its newest sound checkpoint.") from None


def _output_dir(overrides: Sequence[str]) -> Path | None:
    value = dict(map(parse_override, overrides)).get("output_dir")
    try:
        return None if value is None else job_path(value, None)
    except ValueError as error:
        raise UserError(f"--set: output_dir {error}.") from None


def _newest_sound(run: RunDir) -> tuple[Checkpoint | None, dict[Path, str]]:
    checkpoint, damaged = find_newest_valid(run)
    if damaged and checkpoint is None:
        raise DamagedError(
            "\n  ".join([f"No checkpoint of {run} is sound:", *damaged.values()])
            + "\nRestore one from a copy, or start again with another output_dir."
        )
    return checkpoint, damaged


def _text_of_lost_job(folder: RunDir, record: RunRecord | None, checkpoint: Checkpoint | None) -> str | None:
    """None if the run's own job file is there."""
    if folder.job_file.exists():
        return None
    if checkpoint is not None:
        return checkpoint.job_text
    return record.began_with if record else None


def _current_job(
    folder: RunDir, record: RunRecord | None, checkpoint: Checkpoint | None, overrides: Sequence[str]
) -> Job:
    """The run's own job holds the overrides of earlier resumes, whether or not a checkpoint followed them."""
    text = _text_of_lost_job(folder, record, checkpoint)
    return stored_job.read_stored_job(folder.job_file, text, folder, overrides)


def _continue(
    folder: RunDir,
    record: RunRecord | None,
    named: Checkpoint | None,
    overrides: Sequence[str],
    paths: dict[str, Any],
) -> StartPlan:
    refuse_linked_logs(folder)
    if named is None:
        checkpoint, damaged = _newest_sound(folder)
    else:
        newer, damaged = find_newest_valid(folder, after_step=named.state.step)
        if newer is not None:
            raise UserError(
                f"{named.path} is older than {newer.path.name}, which resuming it here would destroy. "
                "Branch off with --set output_dir=NEW, or give the run's folder to resume the newest."
            )
        checkpoint = named
    current = updated(_current_job(folder, record, checkpoint, overrides), "data", **paths)
    job = stored_job.with_overrides(current, folder.job_file, overrides)
    changed = _changed(checkpoint, job, overrides)
    record = record or _new_record(current)
    finished = record.status == "finished" and (checkpoint is None or checkpoint.state.step == record.step)
    finished = finished and differences(current, job).keys() <= {DEVICE}
    if checkpoint is None and record.step and not finished:
        raise UserError(
            f"{folder.path} had reached step {record.step}, but its checkpoints are gone from {folder.checkpoints}. "
            "Put them back, or start again with another output_dir."
        )
    return StartPlan(to_toml(job), record, checkpoint, changed, damaged, finished)


def _new_record(job: Job) -> RunRecord:
    """For a run with no job file of its user's, every key counts as chosen."""
    return RunRecord(began_with=to_toml(job), given=list(flat_settings(job)))


def _branch(
    named: Checkpoint | None, run: RunDir | None, folder: RunDir, overrides: Sequence[str], stack: ExitStack
) -> StartPlan:
    checkpoint, damaged = _newest_sound(run) if named is None and run else (named, {})
    if checkpoint is None:
        raise UserError(f"{run} has no checkpoint to branch off from.")
    stack.enter_context(hold_lock(folder))
    if named is None and run:
        current = _current_job(run, None, checkpoint, overrides)
    else:
        current = stored_job.read_stored_job(checkpoint.job_file, None, run, overrides)
    job = stored_job.with_overrides(current, checkpoint.job_file, overrides)
    changed = _changed(checkpoint, job, overrides)
    record = read_record(folder)
    if record is None or record.began_with != to_toml(job) or folder.checkpoint_steps() or record.status != "running":
        outputs.claim_run_folder(folder, "Branch into a new folder, or resume that one without --set output_dir.")
    # Otherwise this same command was killed before it had copied a checkpoint.
    return StartPlan(to_toml(job), _new_record(job), checkpoint, changed, damaged, is_branch=True)


def _changed(checkpoint: Checkpoint | None, job: Job, overrides: Sequence[str]) -> list[str]:
    if checkpoint is None:
        return []
    saved = stored_job.read_job_for_comparison(checkpoint.job_file, None, job)
    job = job.model_copy(update={"output_dir": checkpoint.run.path if checkpoint.run else saved.output_dir})
    stored_job.refuse_fixed_changes(saved, job, checkpoint.path)
    # On other ranks, the same `accumulate` is a new step size if the user insists on it.
    insisted = [name for name, _ in map(parse_override, overrides) if name == "train.accumulate"]
    return [*differences(saved, job), *insisted]
