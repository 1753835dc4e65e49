"""The live display of a training run: a progress bar, with recent validations above it and figures below it.

Where the output is not a terminal there is no live display, and messages are printed as plain lines.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from accel_asr.reporting import tables
from accel_asr.reporting.tables import single_line
from accel_asr.utils.terminal import show
from accel_asr.utils.text import printable

_MAX_VALIDATION_ROWS = 5
_MIN_HEIGHT_FOR_TABLES = 20  # in rows; a shorter terminal shows only the bar and the lines below it
_REFRESHES_PER_SECOND = 2


@dataclass(frozen=True)
class ProgressPosition:
    """Where training is, and how many optimizer steps remain.

    With `data.slices`, each epoch visits the corpus in several slices, and holds only one of them in memory.
    """

    step: int
    epoch: int
    slice: int
    slices: int  # the number of slices in each epoch
    left_in_slice: int
    left_in_epoch: int
    left: int  # the steps that remain in the whole run


@dataclass
class DisplayContent:
    """What is shown around the progress bar. The reporter updates it, and each refresh of the display reads it."""

    # The tables above the bar.
    validations: Sequence[Mapping[str, Any]] = ()  # the "valid" lines of `metrics.jsonl`
    best_step: int | None = None
    samples: Sequence[tuple[str, str]] = ()  # pairs of a reference and its hypothesis

    # The lines below the bar. They are kept apart from it, so that everything fits 80 columns.
    training_figures: str = ""  # the latest loss, learning rate and speed
    best_and_memory: str = ""  # such as "best WER 12.30% at step 400  memory 3.1 GB"
    notice: str = ""  # such as the reply to a Ctrl-C


def _build_tables(content: DisplayContent) -> Iterator[RenderableType]:
    if content.validations:
        yield _validation_table(content.validations[-_MAX_VALIDATION_ROWS:], content.best_step)
    if content.samples:
        yield Text()
        yield _sample_table(content.samples)


def _validation_table(lines: Sequence[Mapping[str, Any]], best_step: int | None) -> Table:
    metrics = tables.metrics_to_show(lines)
    rows = []
    for line in lines:
        marker = single_line("best" if line["step"] == best_step else "", "green")
        rows.append([line["set"], line["step"], *tables.score_cells(line, metrics), marker])
    return tables.build_table(["validation", "step", *tables.score_headings(metrics), ""], rows)


def _sample_table(samples: Sequence[tuple[str, str]]) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False, expand=True)
    for heading in ("reference", "hypothesis"):
        table.add_column(heading, ratio=1, no_wrap=True, overflow="ellipsis")
    for reference, hypothesis in samples:
        hypothesis_cell = single_line(hypothesis) if hypothesis else Text("(nothing)", style="dim")
        table.add_row(single_line(reference), hypothesis_cell)
    return table


class _ProgressWithContent(Progress):
    """rich's progress bar, with the `DisplayContent` drawn around it."""

    def __init__(self, content: DisplayContent, console: Console) -> None:
        self._content = content  # set first, since rich's constructor already calls `get_renderables`
        super().__init__(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            refresh_per_second=_REFRESHES_PER_SECOND,
        )

    def get_renderables(self) -> Iterator[RenderableType]:
        content = self._content
        upper_tables = list(_build_tables(content))
        if upper_tables and self.console.height >= _MIN_HEIGHT_FOR_TABLES:
            yield Text()
            yield from upper_tables
            yield Text()
        yield from super().get_renderables()
        for text in (content.training_figures, content.best_and_memory, content.notice):
            if text:
                yield single_line(text)


class Display:
    """Shows progress and messages. On a terminal, the live display appears with the first step."""

    def __init__(self, content: DisplayContent) -> None:
        self._content = content
        self._console = Console()
        self._bar: _ProgressWithContent | None = None
        # The first step that this process finished, and when. The average speed is measured from there.
        self._first_step: int | None = None
        self._first_step_time = 0.0
        self.position_text = ""  # such as "step 120/4000  epoch 1"
        self.time_left_text = ""  # such as "0:41:07 left"; empty until the second step

    @property
    def is_live(self) -> bool:
        """Whether the progress bar is on the screen."""
        return self._bar is not None

    def advance(self, position: ProgressPosition) -> None:
        """Moves the bar to the step that has just finished."""
        now = time.monotonic()
        if self._first_step is None:
            self._first_step = position.step
            self._first_step_time = now
        self.position_text = _format_position(position)
        if position.step > self._first_step:
            seconds_per_step = (now - self._first_step_time) / (position.step - self._first_step)
            self.time_left_text = _format_time_left(position, seconds_per_step)

        if self._bar is None and self._console.is_terminal and not self._console.is_dumb_terminal:
            self._start_bar()
        if self._bar is not None:
            self._bar.update(
                self._bar.task_ids[0],
                description=self.position_text,
                completed=position.step,
                total=position.step + position.left,
                left=self.time_left_text,
            )

    def _start_bar(self) -> None:
        self._bar = _ProgressWithContent(self._content, self._console)
        self._bar.add_task("", left="")
        self._bar.start()
        self._console.show_cursor()  # rich hides it, and a kill would leave it hidden

    def show(self, text: str, error: bool = False) -> None:
        """Prints a message, above the bar if there is one. A closed pipe is ignored, so that training goes on."""
        if self._bar is None:
            show(text, error)
            return
        with contextlib.suppress(OSError):
            self._console.print(Text(printable(text), style="yellow" if error else ""), soft_wrap=True)

    def close(self) -> None:
        """Removes the bar, and leaves the tables on the screen."""
        bar = self._bar
        if bar is None:
            return
        self._bar = None
        with contextlib.suppress(OSError):
            bar.stop()
            for table in _build_tables(self._content):
                self._console.print(table)


def _format_position(position: ProgressPosition) -> str:
    text = f"step {position.step}/{position.step + position.left}  epoch {position.epoch}"
    if position.slices > 1:
        text += f"  slice {position.slice}/{position.slices}"
    return text


def _format_time_left(position: ProgressPosition, seconds_per_step: float) -> str:
    def duration(steps: int) -> timedelta:
        return timedelta(seconds=round(steps * seconds_per_step))

    text = f"{duration(position.left)} left"
    if position.slices > 1:
        text += f" (slice {duration(position.left_in_slice)}, epoch {duration(position.left_in_epoch)})"
    return text
