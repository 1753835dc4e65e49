"""The one place that a run reports to."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accel_asr.errors import counted, printable
from accel_asr.reporting.files import LOG_FILE, METRICS_FILE, LineFile
from accel_asr.reporting.terminal import Display, Place, scores_in_words, step_in_words
from accel_asr.reporting.trackers import Trackers


def rounded(value: Any) -> Any:
    """Seven digits are all that fp32 has. JSON has no NaN, so what is not finite becomes null."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.7g}") if math.isfinite(value) else None


class Reporter:
    """Silent, for all ranks but the main one."""

    metrics_lines = 0

    def say(self, text: str) -> None:
        """For the terminal and the log."""

    def warn(self, text: str) -> None:
        """As `say`, on standard error."""

    def note(self, text: str) -> None:
        """For the log only."""

    def advance(self, place: Place) -> None:
        """Called after each step."""

    def event(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        """A line of `metrics.jsonl`."""

    def sync(self) -> None:
        """Make the metrics durable, or raise `OSError`."""

    def close(self) -> None:
        """End the progress display and the trackers."""


class MainReporter(Reporter):
    def __init__(self, run: Path, metrics_lines: int) -> None:
        self.metrics_lines = metrics_lines
        self._run, self._display = run, Display()
        self._metrics, self._log = LineFile(run / METRICS_FILE), LineFile(run / LOG_FILE)
        self._trackers: Trackers | None = None

    def track(self, names: Sequence[str], step: int, settings: Mapping[str, Any]) -> None:
        self._trackers = Trackers(names, self._run, step, settings, self.warn)

    def say(self, text: str) -> None:
        self.note(text)
        self._display.show(text)

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")
        self._display.show(f"Warning: {text}", error=True)

    def note(self, text: str) -> None:
        self._log.add(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(text)}")

    def advance(self, place: Place) -> None:
        self._display.advance(place)

    def event(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        fields = {name: rounded(value) for name, value in fields.items()}
        self._metrics.add(json.dumps({"event": event, "step": step, **fields}, ensure_ascii=False))
        self.metrics_lines += 1
        if event != "start":
            self._describe(event, step, fields)
            if self._trackers is not None:
                self._trackers.log(event, step, fields)

    def _describe(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        display = self._display
        if event == "train":
            display.set_figures(figures := step_in_words(fields))
            (self.note if display.is_live else self.say)(f"{display.place}  {figures}  {display.time_left}".strip())
        elif event == "epoch":
            self.note(
                f"epoch {fields['epoch']}: {counted(fields['utterances'], 'utterance')} in {fields['seconds']:.1f} s"
            )
        else:
            name = event if fields["set"] == event else f"{event} {fields['set']}"
            self.say(
                f"{name} at step {step}: {scores_in_words(fields)}  ({counted(fields['utterances'], 'utterance')})"
            )

    def sync(self) -> None:
        self._metrics.sync()

    def close(self) -> None:
        self._display.close()
        trackers, self._trackers = self._trackers, None
        if trackers is not None:
            trackers.close()
