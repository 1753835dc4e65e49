"""TensorBoard, Weights & Biases, and the other trackers that Accelerate knows."""

import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accelerate import tracking

from accel_asr.errors import UserError
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.metrics import read_metrics
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")


@dataclass(frozen=True)
class TrackerConfig:
    """Which trackers to start, and what to tell them."""

    names: Sequence[str]  # the job's `log.trackers`
    step: int  # the step that training starts or resumes from
    settings: Mapping[str, Any]  # the job, with dotted keys


def check_trackers(names: Sequence[str]) -> None:
    installed = {str(kind) for kind in tracking.get_available_trackers()}
    for name in names:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise UserError(f'log.trackers: "{name}" is none of {format_list(tracking.LOGGER_TYPE_TO_CLASS, 20)}.')
        if name not in installed:
            raise UserError(f"log.trackers: {name} is not installed. Run: pip install {name}")


class _Wandb:
    """One W&B run for all starts, whose charts have the logged value `step` as their x axis.

    W&B numbers its rows with `_step`, and drops a row whose number it has passed. A resume from an older checkpoint
    logs steps again, so those get new row numbers.
    """

    def __init__(self, run: RunDir, settings: Mapping[str, Any]) -> None:
        if not run.wandb_id_file.exists():
            disk.write_file(run.wandb_id_file, uuid.uuid4().hex[:12].encode())
        same = {"id": run.wandb_id_file.read_text().strip(), "resume": "allow", "name": run.path.name, "dir": run.path}
        # It would keep a copy of the terminal, and of the command with whatever secret that holds.
        quiet = {"console": "off", "x_disable_meta": True, "disable_git": True, "quiet": True, "login_timeout": 30}
        self._tracker = tracking.WandBTracker(os.environ.get("WANDB_PROJECT", "accel-asr"), **same, settings=quiet)
        self._tracker.start()
        self._tracker.store_init_configuration(dict(settings))
        self._tracker.run.define_metric("step", hidden=True)
        self._tracker.run.define_metric("*", step_metric="step")
        # Offline, W&B does not know how far the earlier starts came.
        self._row_file = run.wandb_row_file
        self._row_file.parent.mkdir(exist_ok=True)
        last_row = int(self._row_file.read_text()) if self._row_file.exists() else -1
        self._row = max(last_row, self._tracker.run.step - 1)
        self._step: int | None = None

    def log(self, values: Mapping[str, float], step: int) -> None:
        if step != self._step:
            self._step = step
            self._row = max(step, self._row + 1)
            disk.write_file(self._row_file, str(self._row).encode())
        self._tracker.log({**values, "step": step}, step=self._row)

    def finish(self) -> None:
        self._tracker.finish()


def _started(name: str, run: RunDir, step: int, settings: Mapping[str, Any]) -> Any:
    if name == "wandb":
        return _Wandb(run, settings)
    if name == "tensorboard":  # which gets no settings, since it would file them as a run of their own
        return _tensorboard(run, step)
    kind = tracking.LOGGER_TYPE_TO_CLASS[name]
    tracker = kind(run.path.name, run.path) if kind.requires_logging_directory else kind(run.path.name)
    tracker.start()
    tracker.store_init_configuration(dict(settings))
    return tracker


def _tensorboard(run: RunDir, step: int) -> Any:
    """Hides what earlier starts logged from `step` on, and logs again what the checkpoint has kept of that step."""
    tracker = tracking.TensorBoardTracker(run.tensorboard.name, run.path, purge_step=step)
    tracker.start()
    for line in read_metrics(run):
        event = line.pop("event")
        if line.pop("step") == step and event != "start":
            tracker.log(_scalars(event, line), step=step)
    return tracker


def _scalars(event: str, fields: Mapping[str, Any]) -> dict[str, float]:
    group = event if fields.get("set", event) == event else f"{event}/{fields['set']}"
    return {f"{group}/{name}": value for name, value in fields.items() if isinstance(value, int | float)}


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        text = text.replace(value, f"${name}") if _SECRET.search(name) and len(value) >= 8 else text
    return text


class Trackers:
    """One that fails is dropped with a warning: `metrics.jsonl` has the same figures, and the run matters more."""

    def __init__(self, run: RunDir, config: TrackerConfig, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._trackers: dict[str, Any] = dict.fromkeys(config.names)
        self._each(lambda name: self._trackers.update({name: _started(name, run, config.step, config.settings)}))

    def log(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        values = _scalars(event, fields)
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
