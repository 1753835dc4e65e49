"""The one place that a run reports to."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from accel_asr.reporting.advice import LINES_READ, advice
from accel_asr.reporting.live import Display, ProgressPosition
from accel_asr.reporting.terminal import format_score, format_scored_set_size, format_scores, format_step
from accel_asr.reporting.trackers import TrackerConfig, Trackers
from accel_asr.run_dir.hypotheses import Hypothesis, write_hypotheses
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.line_file import LineFile
from accel_asr.run_dir.metrics import read_metrics
from accel_asr.utils.text import format_count, printable

_SAMPLES = 3
_SCORED = {"base": ("test", "of the base"), "average": ("valid", "of the average")}  # the kind of set, and the weights


@dataclass(frozen=True)
class BestScore:
    """The best validation so far, by the metric that ranks the checkpoints."""

    step: int
    metric: str
    value: float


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

    def advance(self, place: ProgressPosition) -> None:
        """Called after each step."""

    def event(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        """A line of `metrics.jsonl`."""

    def hypotheses(self, event: str, name: str, rows: Callable[[], Sequence[Hypothesis]]) -> None:
        """Of one validation or test set."""

    def sync(self) -> None:
        """Make the metrics durable, or raise `OSError`."""

    def end_display(self) -> None:
        """Called after the last step."""

    def close(self) -> None:
        """End the progress display and the trackers."""


class WarningReporter(Reporter):
    """Passes on warnings and nothing else, for a command that must not write to the run's logs."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn

    def warn(self, text: str) -> None:
        self._warn(text)


class MainReporter(Reporter):
    def __init__(
        self,
        run: RunDir,
        metrics_lines: int,
        best: Callable[[], BestScore | None],
        memory: Callable[[], int],
        trackers: TrackerConfig,
    ) -> None:
        self.metrics_lines, self._best, self._memory = metrics_lines, best, memory
        self._run, self._display = run, Display()
        self._metrics, self._log = LineFile(run.metrics_file), LineFile(run.log_file)
        self._train, self._advised = list[Mapping[str, Any]](), set[str]()
        self._valid = [one for one in read_metrics(run) if one["event"] == "valid"]
        self._is_stale = True  # the ranking takes in a validation only after it is reported
        self._trackers: Trackers | None = Trackers(run, trackers, self.warn)

    def say(self, text: str) -> None:
        self.note(text)
        self._display.show(text)

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")
        self._display.show(f"Warning: {text}", error=True)

    def note(self, text: str) -> None:
        self._log.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(text)}")

    def advance(self, place: ProgressPosition) -> None:
        if self._is_stale:
            self._refresh()
        self._display.advance(place)

    def announce(self, text: str) -> bool:
        """For a signal handler, which must not write into the live display. False if there is none."""
        self._display.board.notice = text
        return self._display.is_live

    def _refresh(self) -> None:
        board, best, self._is_stale = self._display.board, self._best(), False
        board.validations, board.best_step = list(self._valid), best.step if best else None
        ranked = f"best {format_score(best.metric, best.value)} at step {best.step}  " if best else ""
        board.standing = f"{ranked}memory {decimal(self._memory())}"

    def hypotheses(self, event: str, name: str, rows: Callable[[], Sequence[Hypothesis]]) -> None:
        found = rows()
        with contextlib.suppress(OSError):  # only the report reads them
            write_hypotheses(self._run, event, name, found)
        if event == "valid" and name == self._valid[0]["set"]:
            chosen = found[:: max(len(found) // _SAMPLES, 1)][:_SAMPLES]
            self._display.board.samples = [(one.reference, one.hypothesis) for one in chosen]

    def _advise(self) -> None:
        ranking = [one for one in self._valid if one["set"] == self._valid[0]["set"]]
        for fault, text in advice(self._train, ranking):
            if fault not in self._advised:
                self._advised.add(fault)
                self.say(f"Advice: {text}")

    def event(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        fields = {name: rounded(value) for name, value in fields.items()}
        self._metrics.append(json.dumps({"event": event, "step": step, **fields}, ensure_ascii=False))
        self.metrics_lines += 1
        if event != "start":
            self._is_stale = True
            self._describe(event, step, fields)
            self._advise()
            if self._trackers is not None:
                self._trackers.log(event, step, fields)

    def _describe(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        display = self._display
        if event == "train":
            self._train = [*self._train[-LINES_READ:], {"step": step, **fields}]
            display.board.figures = figures = format_step(fields)
            (self.note if display.is_live else self.say)(f"{display.place}  {figures}  {display.time_left}".strip())
        elif event == "epoch":
            self.note(
                f"epoch {fields['epoch']}: {format_count(fields['utterances'], 'utterance')} in {fields['seconds']:.1f} s"
            )
        else:
            kind, weights = _SCORED.get(event, (event, f"at step {step}"))
            name = kind if fields["set"] == kind else f"{kind} {fields['set']}"
            self._valid += [{"step": step, **fields}] * (event == "valid")
            (self.note if display.is_live and event == "valid" else self.say)(
                f"{name} {weights}: {format_scores(fields)}  ({format_scored_set_size(fields)})"
            )

    def sync(self) -> None:
        self._metrics.sync()

    def end_display(self) -> None:
        self._refresh()
        self._display.close()

    def close(self) -> None:
        self.end_display()
        trackers, self._trackers = self._trackers, None
        if trackers is not None:
            trackers.close()
