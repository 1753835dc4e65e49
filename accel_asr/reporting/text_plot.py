"""Draws a small line chart in the terminal, out of Braille characters."""

import itertools
import sys
from collections.abc import Sequence

import plotille
from rich.console import Console

_ROWS = 5
_DOTS_PER_ROW = 4  # a Braille character is four dots high
_LABEL_WIDTH = 8
_AXIS_WIDTH = _LABEL_WIDTH + 2  # with a space and the axis line
_MAX_CHART_WIDTH = 100
_MIN_CANVAS_WIDTH = 10


def draw_curve(title: str, points: Sequence[tuple[float, float]]) -> list[str]:
    """Returns the lines of a chart of (step, value) points.

    There are no lines if the points cover fewer than two steps, or if the terminal's encoding has no Braille.
    """
    steps = [step for step, _ in points]
    values = [value for _, value in points]
    has_braille = (sys.stdout.encoding or "").lower().startswith("utf")
    if len(set(steps)) < 2 or not has_braille:
        return []
    first_step = min(steps)
    last_step = max(steps)
    low = min(values)
    high = max(values)
    value_range = (high - low) or 1  # a flat curve would divide by zero
    scaled = [((step - first_step) / (last_step - first_step), (value - low) / value_range) for step, value in points]

    # The points are scaled to 0..1. plotille drops a point on a canvas's upper limits, so those lie just beyond 1.
    width = max(min(Console().width, _MAX_CHART_WIDTH) - _AXIS_WIDTH, _MIN_CANVAS_WIDTH)
    dot_height = 1 / (_ROWS * _DOTS_PER_ROW - 1)
    canvas = plotille.Canvas(width, _ROWS, xmin=0, xmax=1 + 1 / width, ymin=0, ymax=1 + dot_height)
    for start, end in itertools.pairwise(scaled):
        canvas.line(*start, *end)

    labels = [""] * _ROWS
    labels[0] = f"{high:.3g}"
    labels[-1] = f"{low:.3g}"
    rows = [f"{label:>{_LABEL_WIDTH}} │{row}" for label, row in zip(labels, canvas.plot().split("\n"), strict=True)]
    left_half = width // 2
    x_axis = f"{'step':>{_LABEL_WIDTH}}  {first_step:<{left_half},.0f}{last_step:>{width - left_half},.0f}"
    return [title, *rows, x_axis]
