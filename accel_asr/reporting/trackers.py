"""Sends a run's metrics to TensorBoard, Weights & Biases, and the other experiment trackers that Accelerate knows."""

import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from accelerate import tracking

from accel_asr.errors import UserError
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.metrics import read_metrics
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

_SECRET_VARIABLE = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")  # found in names such as WANDB_API_KEY and HF_TOKEN
_MIN_SECRET_LENGTH = 8  # a shorter value, such as "1", would match innocent text
_MAX_LISTED_TRACKERS = 20
_WANDB_ID_LENGTH = 12
# By default W&B uploads the terminal's output, the command line and the state of git, which may hold secrets.
# The first three settings turn that off. The timeout keeps a login prompt from holding up training for ever.
_WANDB_SETTINGS = {"console": "off", "x_disable_meta": True, "disable_git": True, "quiet": True, "login_timeout": 30}


@dataclass(frozen=True)
class TrackerConfig:
    """Which trackers to start, and what to tell them."""

    names: Sequence[str]  # the job's `log.trackers`
    step: int  # the step that training starts or resumes from
    settings: Mapping[str, Any]  # the job (the run's settings), under keys such as "optim.lr"


def check_trackers(names: Sequence[str]) -> None:
    """Raises unless each name is a tracker that Accelerate knows and that is installed."""
    installed = {str(tracker_type) for tracker_type in tracking.get_available_trackers()}
    for name in names:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            known = format_list(tracking.LOGGER_TYPE_TO_CLASS, _MAX_LISTED_TRACKERS)
            raise UserError(f'log.trackers: "{name}" is none of {known}.')
        if name not in installed:
            raise UserError(f"log.trackers: {name} is not installed. Run: pip install {name}")


class Trackers:
    """All of a run's trackers.

    One that fails is dropped with a warning: `metrics.jsonl` has the same figures, and the run matters more.
    """

    def __init__(self, run: RunDir, config: TrackerConfig, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._trackers: dict[str, Any] = {}
        for name in dict.fromkeys(config.names):
            with self._drop_on_failure(name):
                self._trackers[name] = _start_tracker(name, run, config)

    def log(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        """Sends the numbers in one line of `metrics.jsonl` to every tracker."""
        scalars = _to_scalars(event, fields)
        for name, tracker in list(self._trackers.items()):
            with self._drop_on_failure(name):
                tracker.log(scalars, step=step)

    def close(self) -> None:
        """Finishes every tracker. Later calls to `log` and `close` do nothing."""
        for name in list(self._trackers):
            with self._drop_on_failure(name):
                self._trackers.pop(name).finish()

    @contextmanager
    def _drop_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.debug("The %s tracker raised %s", name, type(error).__name__)  # a traceback could show a secret
            self._trackers.pop(name, None)
            self._warn(f"The {name} tracker failed, and is off until the next start: {_hide_secrets(str(error))}")


def _start_tracker(name: str, run: RunDir, config: TrackerConfig) -> Any:
    """Returns a started tracker, which has the methods `log` and `finish`."""
    if name == "wandb":
        return _WandbTracker(run, config.settings)
    if name == "tensorboard":
        return _start_tensorboard(run, config.step)
    tracker_class = tracking.LOGGER_TYPE_TO_CLASS[name]
    if tracker_class.requires_logging_directory:
        tracker = tracker_class(run.path.name, run.path)
    else:
        tracker = tracker_class(run.path.name)
    tracker.start()
    tracker.store_init_configuration(dict(config.settings))
    return tracker


def _start_tensorboard(run: RunDir, step: int) -> Any:
    """Starts TensorBoard so that each step appears once, even when a resume repeats steps.

    `purge_step` hides whatever was logged at `step` or later. A resume repeats only the later steps, so the lines of
    `step` itself are logged again here. The job's settings are not sent, since they would show as a run of their own.
    """
    tracker = tracking.TensorBoardTracker(run.tensorboard.name, run.path, purge_step=step)
    tracker.start()
    for line in read_metrics(run):
        if line["step"] == step and line["event"] != "start":
            fields = {name: value for name, value in line.items() if name not in ("event", "step")}
            tracker.log(_to_scalars(line["event"], fields), step=step)
    return tracker


class _WandbTracker:
    """Logs to one Weights & Biases run across all resumes.

    W&B numbers its rows, and drops a row whose number is below one that it has seen. A resume from an older checkpoint
    repeats steps, so those get new row numbers, and the charts use the logged value `step` as their x axis. W&B's own
    API calls the row number "step" too, as in `run.step` and `log(step=...)`.
    """

    def __init__(self, run: RunDir, job_settings: Mapping[str, Any]) -> None:
        if not run.wandb_id_file.exists():
            disk.write_file(run.wandb_id_file, uuid.uuid4().hex[:_WANDB_ID_LENGTH].encode())
        self._tracker = tracking.WandBTracker(
            os.environ.get("WANDB_PROJECT", "accel-asr"),
            id=run.wandb_id_file.read_text().strip(),
            resume="allow",
            name=run.path.name,
            dir=run.path,
            settings=dict(_WANDB_SETTINGS),
        )
        self._tracker.start()
        self._tracker.store_init_configuration(dict(job_settings))
        self._tracker.run.define_metric("step", hidden=True)
        self._tracker.run.define_metric("*", step_metric="step")
        # Offline, W&B does not know the last row from before the resume, so that number is kept in a file too.
        self._row_file = run.wandb_row_file
        self._row_file.parent.mkdir(exist_ok=True)
        stored_row = int(self._row_file.read_text()) if self._row_file.exists() else -1
        self._row = max(stored_row, self._tracker.run.step - 1)  # the last row used; `run.step` is W&B's next row
        self._step: int | None = None  # the training step of that row

    def log(self, values: Mapping[str, float], step: int) -> None:
        if step != self._step:
            self._step = step
            self._row = max(step, self._row + 1)  # the training step itself, unless a resume has gone back
            disk.write_file(self._row_file, str(self._row).encode())
        self._tracker.log({**values, "step": step}, step=self._row)

    def finish(self) -> None:
        self._tracker.finish()


def _to_scalars(event: str, fields: Mapping[str, Any]) -> dict[str, float]:
    """Returns the numeric fields under names such as "train/loss", or "valid/dev/wer" for a set with a name."""
    set_name = fields.get("set", event)
    prefix = event if set_name == event else f"{event}/{set_name}"
    return {f"{prefix}/{name}": value for name, value in fields.items() if isinstance(value, int | float)}


def _hide_secrets(text: str) -> str:
    """Returns the text with the value of each secret environment variable replaced by the variable's name."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, f"${name}")
    return text
