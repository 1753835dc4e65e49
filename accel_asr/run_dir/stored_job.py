"""Jobs that a run has stored, and what may change in them."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomlkit

from accel_asr.errors import UserError
from accel_asr.job import DataSection, Job, TrainSection, consent
from accel_asr.job.changes import differences, flat_settings, relocate, updated
from accel_asr.job.consent import CODE_DIR, user_classes
from accel_asr.job.migration import migrate
from accel_asr.job.source import JobSource, parse_override, to_toml
from accel_asr.models.registry import family_of, resolve_job
from accel_asr.utils.text import format_list

DEVICE = "train.device"

_AS_BEFORE = {"trust_duration": False, "max_left_out": 1.0, "subtitles": False, "join": False}
_FIXED = ("seed", "model.", "optim.name", "checkpoint.exclude")


class OtherCode(UserError):
    """A stored job names code that the job at hand does not, so it cannot even be read for comparing."""


def stored_job(path: Path, text: str | None, run: Path | None, overrides: Sequence[str]) -> Job:
    """The job as it was stored, for a run that now lies at `run`.

    The overrides must allow all that it runs. Of them, only the code's folder is applied.
    """
    code_dir = [override for override in overrides if parse_override(override)[0] == CODE_DIR]
    source = JobSource(path, code_dir, text=text)
    consent.require(source, dict(map(parse_override, overrides)), consent.FOR_THE_RUN, run)
    job = _resolved(source)
    if run is None:
        return job
    return updated(relocate(job, run), "model", code_dir=job.model.code_dir)


def earlier_job(path: Path, text: str | None, trusted: Job) -> Job:
    """A stored job, for comparing with one that the user has allowed. It imports only what that one does."""
    source = JobSource(path, consent.overrides(flat_settings(trusted), [CODE_DIR]), text=text)
    if others := set(user_classes(source.table["model"])) - set(user_classes(dict(trusted.model))):
        raise OtherCode(f"{path} names other code than the job does: {format_list(sorted(others))}.")
    return _resolved(source)


def _resolved(source: JobSource) -> Job:
    migrate(source)
    # A stored job has every key of its release. One from before these keys goes on as it began.
    source.table["data"] = {**_AS_BEFORE, **source.table["data"]}
    if not user_classes(source.table["model"]):
        source.table["model"].pop("code_dir", None)
    return resolve_job(source)


def placeholder_job(
    data: Mapping[str, object], overrides: Sequence[str], model: Mapping[str, str] | None = None
) -> JobSource:
    """For commands that take a manifest or a pretrained model in place of a job."""
    text = tomlkit.dumps({"output_dir": "-", "data": data, "model": model or {}, "train": {"steps": 1}})
    return JobSource(Path("job.toml"), overrides, text=text)


def data_settings(data: Path, overrides: Sequence[str]) -> DataSection:
    """What `--set` says about reading some data, before there is a job for it."""
    names = {override: parse_override(override)[0] for override in overrides}
    # data.hold_out_by is refused without a share, which `init` has yet to choose.
    about_data = [text for text, name in names.items() if name.startswith("data.") and name != "data.hold_out_by"]
    return resolve_job(placeholder_job({"train": str(data)}, about_data)).data


def overridden(job: Job, path: Path, overrides: Sequence[str]) -> Job:
    return resolve_job(JobSource(path, overrides, text=to_toml(job)))


def given_differences(old: Job, new: Job, given: Sequence[str]) -> list[str]:
    """Only keys that the user chose count, so that a release with another default still continues the run."""
    compared = set(given) - {CODE_DIR, DEVICE}  # these two describe the machine
    return [change for name, change in differences(old, new).items() if name in compared]


def device_setting(overrides: Sequence[str], stored: Path | None = None) -> str:
    """`train.device` from `--set`, else from a stored job. Ranks need it before they can meet and open a run."""
    given = [override for override in overrides if parse_override(override)[0] == DEVICE]
    if not given and stored is not None:
        with contextlib.suppress(UserError):  # opening the run says what is wrong with its job
            return JobSource(stored).section("train", TrainSection).device
    return JobSource(Path("job.toml"), given, text="train.steps = 1").section("train", TrainSection).device


def refuse_fixed_changes(old: Job, new: Job, checkpoint: Path) -> None:
    free = {CODE_DIR, *(f"model.{name}" for name in family_of(old).resumable_options)}
    fixed = [change for name, change in differences(old, new).items() if name.startswith(_FIXED) and name not in free]
    if fixed:
        raise UserError(
            f"A resume cannot change {', '.join(fixed)}: the checkpoint would lose its meaning. To start a new run "
            f"from its weights, write a job with model.init_from = {tomlkit.string(str(checkpoint)).as_string()}."
        )
