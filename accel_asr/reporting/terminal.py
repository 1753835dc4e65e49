"""The terminal: a live progress display, or plain lines where there is no terminal."""

import contextlib
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from accel_asr.errors import printable

_SHAPES = {"loss": "loss {:.4f}", "acc": "acc {:.3f}", "wer": "WER {:.2f}%", "cer": "CER {:.2f}%", "mer": "MER {:.2f}%"}


def show(text: str, error: bool = False) -> None:
    """A closed pipe or a full disk under the output must not end a run."""
    with contextlib.suppress(OSError):
        stream = sys.stderr if error else sys.stdout
        encoding = stream.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show_warning(text: str) -> None:
    show(f"Warning: {text}", error=True)


def score_in_words(name: str, value: Any) -> str:
    return _SHAPES[name].format(value) if name in _SHAPES else f"{name} {value:.4f}"


def scores_in_words(scores: Mapping[str, Any]) -> str:
    """The mixed error rate is left out where it is the WER, as it is in any script with spaces."""
    names = [name for name in _SHAPES if name != "mer" or scores.get(name) != scores.get("wer")]
    return "  ".join(score_in_words(name, scores[name]) for name in names if scores.get(name) is not None)


def step_in_words(fields: Mapping[str, Any]) -> str:
    return (
        f"{scores_in_words(fields)}  lr {fields['lr']:.2e}  {fields['audio_seconds_per_second']:,.0f} audio s/s  "
        f"data wait {fields['data_wait']:.0%}"
    ).strip()


@dataclass(frozen=True)
class Place:
    """Where a run is, and how many steps it has left."""

    step: int
    epoch: int
    slice: int
    slices: int
    left_in_slice: int
    left_in_epoch: int
    left: int


class _TwoLines(Progress):
    """The figures go on a line of their own, so that they fit 80 columns."""

    figures = ""

    def get_renderables(self) -> Any:
        yield from super().get_renderables()
        yield Text(self.figures, style="dim", no_wrap=True)


class Display:
    def __init__(self) -> None:
        self._console = Console()
        self._progress: _TwoLines | None = None
        self._first: tuple[int, float] | None = None
        self.place = self.time_left = ""

    @property
    def is_live(self) -> bool:
        return self._progress is not None

    def advance(self, place: Place) -> None:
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
            self._progress = _TwoLines(*columns, console=self._console, transient=True, refresh_per_second=2)
            self._progress.add_task("", left="")
            self._progress.start()
            self._console.show_cursor()  # a kill would leave it hidden
        if self._progress is not None:
            task = self._progress.task_ids[0]
            self._progress.update(task, description=self.place, completed=step, total=total, left=self.time_left)

    def set_figures(self, figures: str) -> None:
        if self._progress is not None:
            self._progress.figures = figures

    def show(self, text: str, error: bool = False) -> None:
        if self._progress is None:
            show(text, error)
            return
        with contextlib.suppress(OSError):
            self._console.print(Text(printable(text), style="yellow" if error else ""), soft_wrap=True)

    def close(self) -> None:
        progress, self._progress = self._progress, None
        if progress is not None:
            with contextlib.suppress(OSError):
                progress.stop()
