"""Draws training curves with matplotlib, as SVG to embed in the HTML report."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

# The palette of Okabe and Ito, whose colours most colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_FIGURE_INCHES = (5.2, 2.7)
_MAX_POINTS = 400  # in each curve
_LOG_SCALE_RATIO = 20  # beyond this ratio of highest to lowest value, a linear axis would flatten the late steps
# Matches attributes such as id="axes_1" and id="matplotlib.axis_2". They are removed, because matplotlib gives every
# figure the same ones and a page must not repeat an ID. Nothing refers to them.
_NUMBERED_ID = re.compile(r' id="\w+\.?\w*_\d+"')


@dataclass(frozen=True)
class Curve:
    """One line in a plot."""

    points: Sequence[tuple[float, float]]  # each is a step and a value
    colour: str
    is_validation: bool  # drawn dashed and with markers


def plot(curves: Sequence[Curve], allow_log_scale: bool, name: str) -> str:
    """Returns an <svg> element with the curves. `name` makes its IDs differ from those of the page's other plots.

    The plot has no title or legend. The page adds those, so that no text of the user's goes through matplotlib.
    """
    # The font type "none" keeps labels as text instead of outlines. The salt goes into the IDs of clip paths.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9}):
        figure = Figure(_FIGURE_INCHES, layout="constrained")
        axes = figure.subplots()
        for curve in curves:
            _draw_curve(axes, curve)
        _style_axes(axes, [value for curve in curves for _, value in curve.points], allow_log_scale)
        output = io.StringIO()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(output, format="svg", metadata=no_metadata)
    document = output.getvalue()
    return _NUMBERED_ID.sub("", document[document.index("<svg") :])


def _draw_curve(axes: Axes, curve: Curve) -> None:
    steps, values = _downsample(curve.points).T
    line_style = "--" if curve.is_validation else "-"
    marker = "o" if curve.is_validation or len(steps) == 1 else ""  # a single point draws no line
    axes.plot(steps, values, line_style, color=curve.colour, marker=marker, markersize=3, linewidth=1.2)


def _downsample(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """Averages neighbouring points until at most `_MAX_POINTS` remain. Returns an array of shape (points, 2).

    For example, 1,000 points are split into 334 groups of at most 3, and each group gives its mean step and value.
    """
    group_size = math.ceil(len(points) / _MAX_POINTS)
    groups = np.array_split(np.array(points, float), math.ceil(len(points) / group_size))
    return np.array([group.mean(0) for group in groups])


def _style_axes(axes: Axes, values: Sequence[float], allow_log_scale: bool) -> None:
    if allow_log_scale and min(values) > 0 and max(values) > _LOG_SCALE_RATIO * min(values):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=min(0, *values))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(_format_tick))
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _format_tick(value: float, position: int | None) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:g}"
