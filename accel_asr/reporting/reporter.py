"""The one object that training reports to. It feeds the terminal, `train.log`, `metrics.jsonl` and the trackers.

The main rank has a `MainReporter`. The other ranks have the base class `Reporter`, which does nothing, so that the
calling code never has to ask which rank it is.
"""

import json
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from accel_asr.reporting.advice import RECENT_LINES, find_advice
from accel_asr.reporting.formatting import format_score, format_scored_set_size, format_scores, format_step
from accel_asr.reporting.live import Display, DisplayContent, ProgressPosition
from accel_asr.reporting.trackers import TrackerConfig, Trackers
from accel_asr.run_dir.hypotheses import Hypothesis, write_hypotheses
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.line_file import LineFile
from accel_asr.run_dir.metrics import MetricsLine, read_metrics
from accel_asr.utils.terminal import show_progress
from accel_asr.utils.text import format_count, printable

logger = logging.getLogger(__name__)

_SAMPLE_COUNT = 3  # hypotheses shown in the live display


@dataclass(frozen=True)
class BestScore:
    """The best validation so far, by the metric that ranks the checkpoints."""

    step: int
    metric: str
    value: float


def round_for_json(value: Any) -> Any:
    """Returns a float rounded to the seven digits that fp32 has. A value of any other type is returned as it is.

    JSON has no NaN or infinity, so those become None.
    """
    if not isinstance(value, float):
        return value
    return float(f"{value:.7g}") if math.isfinite(value) else None


class Reporter:
    """The interface for reporting. This class itself is silent, and serves every rank but the main one."""

    metrics_lines = 0  # how many lines `metrics.jsonl` has

    def say(self, text: str) -> None:
        """Shows a message in the terminal, and writes it to the log."""

    def warn(self, text: str) -> None:
        """Shows a warning on standard error, and writes it to the log."""

    def note(self, text: str) -> None:
        """Writes a message to the log only."""

    def advance(self, position: ProgressPosition) -> None:
        """Updates the progress display. Training calls this after each step."""

    def event(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        """Appends a line to `metrics.jsonl`, shows it, and sends it to the trackers.

        `event` is "start" (a launch of training), "train", "epoch", "valid", "test", "average" (the average of
        checkpoints on a validation set) or "base" (the model before training on a test set). A "start" is only written.
        """

    def hypotheses(self, event: str, set_name: str, make_rows: Callable[[], Sequence[Hypothesis]]) -> None:
        """Stores the hypotheses of one validation or test set. Only the main rank spends time on `make_rows`."""

    def sync(self) -> None:
        """Makes the metrics durable on the disk, or raises `OSError`."""

    def end_display(self) -> None:
        """Removes the progress display. Training calls this after the last step."""

    def close(self) -> None:
        """Removes the progress display, and finishes the trackers."""


class TerminalReporter(Reporter):
    """Shows messages as progress and passes on warnings, for a command that must not write to the run's logs."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn

    def say(self, text: str) -> None:
        show_progress(text)

    def warn(self, text: str) -> None:
        self._warn(text)


class MainReporter(Reporter):
    """The main rank's reporter, which does what `Reporter`'s methods describe."""

    def __init__(
        self,
        run: RunDir,
        metrics_lines: int,
        best: Callable[[], BestScore | None],
        memory: Callable[[], int],
        trackers: TrackerConfig,
    ) -> None:
        """Starts the trackers, such as TensorBoard. `metrics_lines` is how many lines `metrics.jsonl` already has.

        The display calls `best` for the best score so far, and `memory` for the bytes in use.
        """
        self.metrics_lines = metrics_lines
        self._run = run
        self._get_best = best
        self._get_memory = memory
        self._metrics_file = LineFile(run.metrics_file)
        self._log_file = LineFile(run.log_file)
        self._content = DisplayContent()
        self._display = Display(self._content)
        # When a validation is reported, `best` does not include it yet. So an event only sets this flag, and the
        # display's content is refreshed at the next step.
        self._needs_refresh = True
        self._recent_train_lines: deque[MetricsLine] = deque(maxlen=RECENT_LINES)
        self._valid_lines = [line for line in read_metrics(run) if line["event"] == "valid"]
        self._advised_problems: set[str] = set()
        self._trackers = Trackers(run, trackers, self.warn)

    def say(self, text: str) -> None:
        self.note(text)
        self._display.show(text)

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")
        self._display.show(f"Warning: {text}", error=True)

    def note(self, text: str) -> None:
        self._log_file.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(text)}")

    def announce(self, text: str) -> bool:
        """Puts a notice under the progress bar, and returns False if there is no bar to show it.

        This prints nothing itself, so a signal handler can call it without corrupting the live display.
        """
        self._content.notice = text
        return self._display.is_live

    def advance(self, position: ProgressPosition) -> None:
        if self._needs_refresh:
            self._refresh_content()
        self._display.advance(position)

    def event(self, event: str, step: int, fields: Mapping[str, Any]) -> None:
        fields = {name: round_for_json(value) for name, value in fields.items()}
        line = {"event": event, "step": step, **fields}
        self._metrics_file.append(json.dumps(line, ensure_ascii=False))
        self.metrics_lines += 1
        if event == "start":
            return
        self._needs_refresh = True
        if event == "train":
            self._show_training(line)
        elif event == "epoch":
            utterances = format_count(line["utterances"], "utterance")
            self.note(f"epoch {line['epoch']}: {utterances} in {line['seconds']:.1f} s")
        elif event == "valid":
            self._valid_lines.append(line)
            self._say_unless_displayed(_format_scored_set(line))
        else:
            self.say(_format_scored_set(line))
        self._give_new_advice()
        self._trackers.log(event, step, fields)

    def hypotheses(self, event: str, set_name: str, make_rows: Callable[[], Sequence[Hypothesis]]) -> None:
        rows = make_rows()
        try:
            write_hypotheses(self._run, event, set_name, rows)
        except OSError as error:  # only the HTML report needs them, so training goes on
            logger.debug("Cannot store the hypotheses of %s: %s", set_name, error)
        # The live display shows a few evenly spaced hypotheses of the first validation set. `_valid_lines` is not
        # empty here, because the caller reports a set's scores with `event` before its hypotheses.
        if event == "valid" and set_name == self._valid_lines[0]["set"]:
            stride = max(len(rows) // _SAMPLE_COUNT, 1)
            self._content.samples = [(row.reference, row.hypothesis) for row in rows[::stride][:_SAMPLE_COUNT]]

    def sync(self) -> None:
        self._metrics_file.sync()

    def end_display(self) -> None:
        self._refresh_content()
        self._display.close()

    def close(self) -> None:
        self.end_display()
        self._trackers.close()

    def _refresh_content(self) -> None:
        """Updates the display's validation table, best score and memory use."""
        best = self._get_best()
        self._needs_refresh = False
        self._content.validations = list(self._valid_lines)
        self._content.best_step = best.step if best else None
        best_text = f"best {format_score(best.metric, best.value)} at step {best.step}  " if best else ""
        self._content.best_and_memory = f"{best_text}memory {decimal(self._get_memory())}"

    def _show_training(self, line: MetricsLine) -> None:
        self._recent_train_lines.append(line)
        figures = format_step(line)
        self._content.training_figures = figures
        self._say_unless_displayed(f"{self._display.position_text}  {figures}  {self._display.time_left_text}".strip())

    def _say_unless_displayed(self, text: str) -> None:
        """Logs something that the live display shows too. It is printed only if there is no live display."""
        if self._display.is_live:
            self.note(text)
        else:
            self.say(text)

    def _give_new_advice(self) -> None:
        """Says what to do about each problem in the metrics, once per problem."""
        first_set_lines = [line for line in self._valid_lines if line["set"] == self._valid_lines[0]["set"]]
        for problem, text in find_advice(list(self._recent_train_lines), first_set_lines):
            if problem not in self._advised_problems:
                self._advised_problems.add(problem)
                self.say(f"Advice: {text}")


def _format_scored_set(line: MetricsLine) -> str:
    """Returns a "valid", "test", "average" or "base" line as text: the set, the weights that ran, and their scores."""
    if line["event"] == "base":
        role = "test"
        weights = "of the base"  # the model that the run started from
    elif line["event"] == "average":
        role = "valid"
        weights = "of the blend" if line.get("base_weight") else "of the average"
    else:
        role = line["event"]
        weights = f"at step {line['step']}"
    set_label = role if line["set"] == role else f"{role} {line['set']}"  # an unnamed set is named after its role
    return f"{set_label} {weights}: {format_scores(line)}  ({format_scored_set_size(line)})"
