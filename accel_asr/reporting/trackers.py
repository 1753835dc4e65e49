"""TensorBoard, and the other trackers that Accelerate knows."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import tracking

from accel_asr.errors import UserError, listed


def check_trackers(names: Sequence[str]) -> None:
    installed = {str(kind) for kind in tracking.get_available_trackers()}
    for name in names:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise UserError(f'log.trackers: "{name}" is none of {listed(tracking.LOGGER_TYPE_TO_CLASS, 20)}.')
        if name not in installed:
            raise UserError(f"log.trackers: {name} is not installed. Run: pip install {name}")


class Trackers:
    """One that fails is dropped with a warning: `metrics.jsonl` has the same figures, and the run matters more."""

    def __init__(
        self, names: Sequence[str], run: Path, step: int, settings: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._trackers: dict[str, Any] = {}
        for name in names:
            kind = tracking.LOGGER_TYPE_TO_CLASS[name]
            if name == "tensorboard":
                # It hides what an earlier start logged after the checkpoint.
                self._trackers[name] = kind(name, run, purge_step=step + 1)
            else:
                self._trackers[name] = kind(run.name, *[run] * kind.requires_logging_directory)
        self._each(lambda tracker: tracker.start())
        # TensorBoard would file the settings as a run of their own.
        self._each(lambda tracker: tracker.name == "tensorboard" or tracker.store_init_configuration(dict(settings)))

    def log(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        group = event if fields.get("set", event) == event else f"{event}/{fields['set']}"
        values = {f"{group}/{name}": value for name, value in fields.items() if isinstance(value, int | float)}
        self._each(lambda tracker: tracker.log(values, step=step))

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())

    def _each(self, action: Callable[[Any], object]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                action(tracker)
            except Exception as error:
                del self._trackers[name]
                self._warn(f"The {name} tracker failed, and is off until the next start: {error}")
