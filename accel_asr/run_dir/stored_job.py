"""Reads the jobs that are stored in a run and its checkpoints, and decides which of their keys a resume may change.

A job is the settings of a run, as in a job.toml. It can name Python classes and shell pipes. A stored job may come from
someone else, so nothing that it names is imported or run until the user has allowed that (see `consent.py`).
"""

from collections.abc import Sequence
from pathlib import Path

import tomlkit

from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.job.changes import differences, flat_settings, relocate, replace_keys
from accel_asr.job.placeholder import DEVICE
from accel_asr.job.source import JobSource, parse_override, to_toml
from accel_asr.models.migration import migrate
from accel_asr.models.registry import user_classes
from accel_asr.models.resolution import family_of, resolve_job
from accel_asr.run_dir import consent
from accel_asr.run_dir.consent import CODE_DIR
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils.text import format_list

# A resume may not change a key that starts with one of these. The seed decides the order of the data, in which the
# checkpoint stores a position. The others decide which tensors the checkpoint holds, and what they mean.
_FIXED_KEY_PREFIXES = ("seed", "model.", "optim.name", "checkpoint.exclude")


class DifferentCodeError(UserError):
    """A stored job names classes that the user's job does not, so it cannot be read even to compare the two."""


def read_stored_job(path: Path, text: str | None, run: RunDir | None, overrides: Sequence[str]) -> Job:
    """Returns the job stored at `path`. If `text` is given, it is used in place of the file's content.

    If `run` is given, the job's paths are adjusted to where that run is now. The `--set` overrides must allow all
    the code that the job runs, but only `model.code_dir` is applied. `with_overrides` applies the others.
    """
    code_dir_overrides = [override for override in overrides if parse_override(override)[0] == CODE_DIR]
    source = JobSource(path, code_dir_overrides, text=text)
    keys_set_by_user = [parse_override(override)[0] for override in overrides]
    consent.require(source, keys_set_by_user, consent.FOR_THE_RUN, run.path if run else None)
    job = _migrate_and_resolve(source)
    if run is None:
        return job
    # `model.code_dir` is exempt from the adjustment, so it stays the folder that the user has just allowed.
    return replace_keys(relocate(job, run.path), "model", code_dir=job.model.code_dir)


def read_job_for_comparison(path: Path, text: str | None, trusted: Job) -> Job:
    """Returns a stored job so that it can be compared with `trusted`, a job whose code the user has already allowed.

    The stored job's classes are imported from the `model.code_dir` of `trusted`. If it names a class that `trusted`
    does not, this raises `DifferentCodeError` before anything is imported.
    """
    source = JobSource(path, consent.overrides(flat_settings(trusted), [CODE_DIR]), text=text)
    other_classes = set(user_classes(source.table["model"])) - set(user_classes(dict(trusted.model)))
    if other_classes:
        raise DifferentCodeError(f"{path} names other code than the job does: {format_list(sorted(other_classes))}.")
    return _migrate_and_resolve(source)


def _migrate_and_resolve(source: JobSource) -> Job:
    """Fills in the keys that an earlier release did not store, and validates the job. This imports the job's code."""
    source = migrate(source)
    model = source.table["model"]
    if not user_classes(model):  # `resolve_job` refuses a model.code_dir that nothing is imported from
        source = source.with_section("model", {key: value for key, value in model.items() if key != "code_dir"})
    return resolve_job(source)


def with_overrides(job: Job, path: Path, overrides: Sequence[str]) -> Job:
    """Returns the job with the `--set` overrides applied. `path` is the job's file, which errors name."""
    return resolve_job(JobSource(path, overrides, text=to_toml(job)))


def changes_in_user_keys(old: Job, new: Job, user_keys: Sequence[str]) -> list[str]:
    """Returns a description of each key that the user set and that differs between the two jobs.

    Defaults are not compared, so that a release with another default still continues the run.
    """
    compared = set(user_keys) - {CODE_DIR, DEVICE}  # these two describe the machine, not the training
    return [change for key, change in differences(old, new).items() if key in compared]


def refuse_fixed_changes(old: Job, new: Job, checkpoint: Path) -> None:
    """Raises if `new` changes a key that the tensors of `checkpoint`, which `old` produced, depend on."""
    # A model family lists the few keys of [model] that may change all the same, such as `dropout`.
    changeable = {CODE_DIR, *(f"model.{name}" for name in family_of(old).resumable_options)}
    refused = [
        change
        for key, change in differences(old, new).items()
        if key.startswith(_FIXED_KEY_PREFIXES) and key not in changeable
    ]
    if refused:
        raise UserError(
            f"A resume cannot change {', '.join(refused)}: the checkpoint would lose its meaning. To start a new run "
            f"from its weights, write a job with model.init_from = {tomlkit.string(str(checkpoint)).as_string()}."
        )
