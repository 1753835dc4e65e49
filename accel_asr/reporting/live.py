"""The live display of a run, or plain lines where there is no terminal."""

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

from accel_asr.reporting.tables import line, score_table
from accel_asr.utils.terminal import show
from accel_asr.utils.text import printable

_VALIDATIONS = 5
_TALL_ENOUGH = 20  # rows, for more than the progress and its figures


@dataclass(frozen=True)
class ProgressPosition:
    """Where a run is, and how many steps it has left."""

    step: int
    epoch: int
    slice: int
    slices: int
    left_in_slice: int
    left_in_epoch: int
    left: int


@dataclass
class Board:
    """What is shown around the progress bar."""

    figures: str = ""
    standing: str = ""  # the best score, and the memory
    notice: str = ""
    validations: Sequence[Mapping[str, Any]] = ()
    best_step: int | None = None
    samples: Sequence[tuple[str, str]] = ()  # references and hypotheses

    def tables(self) -> Iterator[RenderableType]:
        if self.validations:
            yield score_table(self.validations[-_VALIDATIONS:], self.best_step)
        if self.samples:
            table = Table(box=None, header_style="dim", pad_edge=False, expand=True)
            for name in ("reference", "hypothesis"):
                table.add_column(name, ratio=1, no_wrap=True, overflow="ellipsis")
            for reference, hypothesis in self.samples:
                table.add_row(line(reference), line(hypothesis) if hypothesis else Text("(nothing)", style="dim"))
            yield from (Text(), table)


class _Live(Progress):
    """The figures go on lines of their own, so that they fit 80 columns."""

    board = Board()

    def get_renderables(self) -> Any:
        if (tables := list(self.board.tables())) and self.console.height >= _TALL_ENOUGH:
            yield from (Text(), *tables, Text())
        yield from super().get_renderables()
        yield from (line(text) for text in (self.board.figures, self.board.standing, self.board.notice) if text)


class Display:
    def __init__(self) -> None:
        self._console, self.board = Console(), Board()
        self._progress: _Live | None = None
        self._first: tuple[int, float] | None = None
        self.place = self.time_left = ""

    @property
    def is_live(self) -> bool:
        return self._progress is not None

    def advance(self, place: ProgressPosition) -> None:
        now, step, total = time.monotonic(), place.step, place.step + place.left
        first_step, started = self._first = self._first or (step, now)
        self.place = f"step {step}/{total}  epoch {place.epoch}"
        self.place += f"  slice {place.slice}/{place.slices}" * (place.slices > 1)
        if step > first_step:
            in_slice, in_epoch, in_all = (
                timedelta(seconds=round(steps * (now - started) / (step - first_step)))
                for steps in (place.left_in_slice, place.left_in_epoch, place.left)
            )
            self.time_left = f"{in_all} left" + f" (slice {in_slice}, epoch {in_epoch})" * (place.slices > 1)
        if self._progress is None and self._console.is_terminal and not self._console.is_dumb_terminal:
            columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[left]}")
            self._progress = _Live(*columns, console=self._console, transient=True, refresh_per_second=2)
            self._progress.board = self.board
            self._progress.add_task("", left="")
            self._progress.start()
            self._console.show_cursor()  # a kill would leave it hidden
        if self._progress is not None:
            task = self._progress.task_ids[0]
            self._progress.update(task, description=self.place, completed=step, total=total, left=self.time_left)

    def show(self, text: str, error: bool = False) -> None:
        if self._progress is None:
            show(text, error)
            return
        with contextlib.suppress(OSError):
            self._console.print(Text(printable(text), style="yellow" if error else ""), soft_wrap=True)

    def close(self) -> None:
        """The tables stay on the screen."""
        progress, self._progress = self._progress, None
        if progress is not None:
            with contextlib.suppress(OSError):
                progress.stop()
                for table in self.board.tables():
                    self._console.print(table)
