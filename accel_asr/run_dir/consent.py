"""What a stored job may run only if the command line allows it, since a run or a model may be someone else's."""

import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from accel_asr.errors import UserError
from accel_asr.job.changes import found_again
from accel_asr.job.source import JobSource, flatten
from accel_asr.models.family_table import user_classes
from accel_asr.utils.text import format_list

CODE_DIR, REMOTE_CODE, PIPES = "model.code_dir", "model.trust_remote_code", "data.allow_pipes"
FOR_THE_MODEL = (CODE_DIR, REMOTE_CODE)
FOR_THE_RUN = (*FOR_THE_MODEL, PIPES)

Settings = Mapping[str, Any]  # a job's keys as `section.key`, perhaps not yet validated


def needs(settings: Settings, run: Path | None = None) -> dict[str, tuple[str, str]]:
    """For each key that the job needs consent for: the value to give it, and what the job would do.

    `run` is where the job's run lies now, if it may have moved.
    """
    found = {}
    if classes := user_classes({name: settings.get(f"model.{name}") for name in ("family", "encoder")}):
        folder = Path(str(settings.get(CODE_DIR) or "FOLDER"))
        if run is not None:
            folder = found_again(folder, Path(str(settings.get("output_dir", run))), run)
        found[CODE_DIR] = str(folder), f"import {format_list(classes)}"
    if settings.get(REMOTE_CODE, False) is not False:
        found[REMOTE_CODE] = "true", "run the model.py in it"
    if settings.get(PIPES, False) is not False:
        found[PIPES] = "true", "run the shell commands in its manifests"
    return found


def overrides(settings: Settings, keys: Collection[str] = FOR_THE_RUN, run: Path | None = None) -> list[str]:
    """The values of `--set` that allow all that the job does."""
    return [f"{key}={value}" for key, (value, _) in needs(settings, run).items() if key in keys]


def flags(settings: Settings, keys: Collection[str], run: Path | None) -> str:
    """To append to a printed command."""
    return "".join(f" --set {shlex.quote(override)}" for override in overrides(settings, keys, run))


def resume_command(run: Path, settings: Settings) -> str:
    """Without the program's name."""
    return f"resume --ckpt {shlex.quote(str(run))}{flags(settings, FOR_THE_RUN, run)}"


def transcribe_command(run: Path, settings: Settings) -> str:
    return f"accel-asr transcribe {shlex.quote(str(run))} AUDIO...{flags(settings, FOR_THE_MODEL, run)}"


def require(source: JobSource, given: Collection[str], keys: Collection[str], run: Path | None) -> None:
    """Call this before the job is resolved, which imports its code. `given` holds the keys of `--set`."""
    settings = flatten(source.table)
    settings[CODE_DIR] = source.folder / str(settings.get(CODE_DIR, ""))
    missing = {key: what for key, (_, what) in needs(settings, run).items() if key in keys and key not in given}
    if missing:
        raise UserError(
            f"{source.path.parent} would {' and '.join(missing.values())}. A stored job runs nothing unless you "
            f"allow it. If you trust it, add{flags(settings, missing, run)}"
        )
