"""TensorBoard, Weights & Biases, and the other trackers that Accelerate knows."""

import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import tracking

from accel_asr import disk
from accel_asr.errors import UserError, listed
from accel_asr.reporting.files import WANDB_ID

_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")


def check_trackers(names: Sequence[str]) -> None:
    installed = {str(kind) for kind in tracking.get_available_trackers()}
    for name in names:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise UserError(f'log.trackers: "{name}" is none of {listed(tracking.LOGGER_TYPE_TO_CLASS, 20)}.')
        if name not in installed:
            raise UserError(f"log.trackers: {name} is not installed. Run: pip install {name}")


def _started(name: str, run: Path, step: int, settings: Mapping[str, Any]) -> Any:
    kind = tracking.LOGGER_TYPE_TO_CLASS[name]
    if name == "tensorboard":
        tracker = kind(name, run, purge_step=step + 1)  # it hides what an earlier start logged after the checkpoint
    elif name == "wandb":
        if not (run / WANDB_ID).exists():  # one for all starts, so that they draw one curve
            disk.write_file(run / WANDB_ID, uuid.uuid4().hex[:12].encode())
        same = {"id": (run / WANDB_ID).read_text().strip(), "resume": "allow", "name": run.name, "dir": run}
        # It would keep a copy of the terminal, and of the command with whatever secret that holds.
        quiet = {"console": "off", "x_disable_meta": True, "disable_git": True, "quiet": True, "login_timeout": 30}
        tracker = kind(os.environ.get("WANDB_PROJECT", "accel-asr"), **same, settings=quiet)
    else:
        tracker = kind(run.name, *[run] * kind.requires_logging_directory)
    tracker.start()
    if name != "tensorboard":  # it would file the settings as a run of their own
        tracker.store_init_configuration(dict(settings))
    return tracker


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        text = text.replace(value, f"${name}") if _SECRET.search(name) and len(value) >= 8 else text
    return text


class Trackers:
    """One that fails is dropped with a warning: `metrics.jsonl` has the same figures, and the run matters more."""

    def __init__(
        self, names: Sequence[str], run: Path, step: int, settings: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._trackers: dict[str, Any] = dict.fromkeys(names)
        self._each(lambda name: self._trackers.update({name: _started(name, run, step, settings)}))

    def log(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        group = event if fields.get("set", event) == event else f"{event}/{fields['set']}"
        values = {f"{group}/{name}": value for name, value in fields.items() if isinstance(value, int | float)}
        self._each(lambda name: self._trackers[name].log(values, step=step))

    def close(self) -> None:
        self._each(lambda name: self._trackers[name].finish())

    def _each(self, action: Callable[[str], object]) -> None:
        for name in list(self._trackers):
            try:
                action(name)
            except Exception as error:
                del self._trackers[name]
                self._warn(
                    f"The {name} tracker failed, and is off until the next start: {_without_secrets(str(error))}"
                )
