"""Keeps a stored job from running code unless the user allows it with `--set`.

A run or a model may come from someone else. Its job, which is the job.toml stored with it, can make us import classes
(`model.code_dir`), run a model's own Python file (`model.trust_remote_code`) or run shell commands in manifests
(`data.allow_pipes`). The user consents by setting that key on the command line. The commands that we print for the user
include those flags.
"""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_asr.errors import UserError
from accel_asr.job.changes import find_moved_path
from accel_asr.job.source import JobSource, flatten
from accel_asr.models.registry import user_classes
from accel_asr.utils.text import format_list

CODE_DIR = "model.code_dir"
REMOTE_CODE = "model.trust_remote_code"
PIPES = "data.allow_pipes"

FOR_THE_MODEL = (CODE_DIR, REMOTE_CODE)  # the keys that matter when only the job's model is loaded
FOR_THE_RUN = (*FOR_THE_MODEL, PIPES)  # the keys that matter when its data is read too

Settings = Mapping[str, Any]  # a job with dotted keys, which may not have been validated yet


@dataclass(frozen=True)
class Permission:
    """Something that a job would do, and the value that allows it."""

    action: str  # completes the sentence "The job would ..."
    value: str  # for `--set KEY=VALUE`


def required_permissions(settings: Settings, run: Path | None = None) -> dict[str, Permission]:
    """Returns the permissions that the job needs, by the key that grants each.

    `run` is the present folder of the job's run. If the run has moved, the job's code is looked for near it.
    """
    permissions = {}
    # These two keys may name a class of the user's, as "my.module:MyClass".
    classes = user_classes({name: settings.get(f"model.{name}") for name in ("family", "encoder")})
    if classes:
        code_dir = Path(str(settings.get(CODE_DIR) or "FOLDER"))  # the user fills in FOLDER in the printed command
        if run is not None:
            original_run = Path(str(settings.get("output_dir", run)))
            code_dir = find_moved_path(code_dir, original_run, run)
        permissions[CODE_DIR] = Permission(f"import {format_list(classes)}", str(code_dir))
    # Validation may later turn a value such as "yes" into true, so anything but false needs consent.
    if settings.get(REMOTE_CODE, False) is not False:
        permissions[REMOTE_CODE] = Permission("run the model.py in it", "true")
    if settings.get(PIPES, False) is not False:
        permissions[PIPES] = Permission("run the shell commands in its manifests", "true")
    return permissions


def overrides(settings: Settings, keys: Collection[str] = FOR_THE_RUN, run: Path | None = None) -> list[str]:
    """Returns a KEY=VALUE override for each of the `keys` that the job needs the user to set."""
    return [
        f"{key}={permission.value}" for key, permission in required_permissions(settings, run).items() if key in keys
    ]


def _format_flags(settings: Settings, keys: Collection[str], run: Path | None) -> str:
    """Returns the result of `overrides` as `--set` flags to append to a shell command, each after a space."""
    return "".join(f" --set {shlex.quote(override)}" for override in overrides(settings, keys, run))


def resume_command(run: Path, settings: Settings) -> str:
    """Returns the command that resumes the run. It lacks the program's name, which depends on the launcher."""
    return f"resume --ckpt {shlex.quote(str(run))}{_format_flags(settings, FOR_THE_RUN, run)}"


def transcribe_command(run: Path, settings: Settings) -> str:
    """Returns the command that transcribes audio with the run's model."""
    return f"accel-asr transcribe {shlex.quote(str(run))} AUDIO...{_format_flags(settings, FOR_THE_MODEL, run)}"


def require(source: JobSource, keys_set_by_user: Collection[str], keys: Collection[str], run: Path | None) -> None:
    """Raises if the job needs one of the `keys` and the user has not set it.

    `keys` is `FOR_THE_MODEL` or `FOR_THE_RUN`. `run` is the present folder of the job's run, if it has one.
    Call this before the job is resolved, since resolving imports its code.
    """
    settings = flatten(source.table)
    # The message should name the folder that the code would come from. `model.code_dir` is relative to the job file's
    # folder, and defaults to that folder.
    settings[CODE_DIR] = source.folder / str(settings.get(CODE_DIR, ""))
    missing = {
        key: permission
        for key, permission in required_permissions(settings, run).items()
        if key in keys and key not in keys_set_by_user
    }
    if missing:
        actions = " and ".join(permission.action for permission in missing.values())
        raise UserError(
            f"{source.path.parent} would {actions}. A stored job runs nothing unless you allow it. "
            f"If you trust it, add{_format_flags(settings, missing, run)}"
        )
