"""Tables and curves for the terminal. What users wrote is never read as markup."""

import io
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import plotille
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from accel_asr.reporting.terminal import SHAPES, format_score, shown_scores
from accel_asr.utils.text import printable

_CURVE_ROWS, _AXIS_WIDTH, _WIDEST = 5, 10, 100

Line = Mapping[str, Any]


def line(text: object, style: str = "") -> Text:
    return Text(" ".join(printable(str(text)).split("\n")), style, no_wrap=True, overflow="ellipsis")


def table(names: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> Table:
    """The first `left` columns are words, and the others numbers."""
    made = Table(box=None, header_style="dim", pad_edge=False)
    for number, name in enumerate(names):
        made.add_column(line(name), justify="left" if number < left else "right")
    for row in rows:
        made.add_row(*(one if isinstance(one, Text) else line(one) for one in row))
    return made


def score_cells(scores: Line, names: Sequence[str]) -> list[str]:
    return ["" if scores.get(name) is None else format_score(name, scores[name]).split()[-1] for name in names]


def score_columns(lines: Sequence[Line]) -> tuple[list[str], list[str]]:
    """The scores that any line has, and their headings."""
    names = [name for name in SHAPES if any(name in shown_scores(one) for one in lines)]
    return names, [SHAPES[name].split()[0] for name in names]


def score_table(lines: Sequence[Line], best_step: int | None) -> Table:
    names, headings = score_columns(lines)
    rows = (
        [one["set"], one["step"], *score_cells(one, names), line("best" * (one["step"] == best_step), "green")]
        for one in lines
    )
    return table(["validation", "step", *headings, ""], rows)


def as_text(*things: RenderableType) -> str:
    """At the terminal's width, with no colours."""
    console = Console(file=(text := io.StringIO()), width=Console().width if sys.stdout.isatty() else 200)
    console.print(*things)
    return "\n".join(one.rstrip() for one in text.getvalue().splitlines())


def curve(title: str, points: Sequence[tuple[float, float]]) -> list[str]:
    """In Braille dots. Nothing for fewer than two points, or on a terminal that has no such dots."""
    if len({step for step, _ in points}) < 2 or not (sys.stdout.encoding or "").lower().startswith("utf"):
        return []
    (first, last), (low, high) = ((min(side), max(side)) for side in zip(*points, strict=True))
    width = max(min(Console().width, _WIDEST) - _AXIS_WIDTH, 10)
    canvas = plotille.Canvas(width, _CURVE_ROWS, xmin=0, xmax=1 + 1 / width, ymin=0, ymax=1 + 1 / 19)
    scaled = [((step - first) / (last - first), (value - low) / ((high - low) or 1)) for step, value in points]
    for start, end in itertools.pairwise(scaled):
        canvas.line(*start, *end)
    labels = [f"{high:.3g}", *[""] * (_CURVE_ROWS - 2), f"{low:.3g}"]
    rows = (f"{label:>8} │{row}" for label, row in zip(labels, canvas.plot().split("\n"), strict=True))
    return [title, *rows, f"{'step':>8}  {first:<{width // 2},.0f}{last:>{width - width // 2},.0f}"]
