"""Curves as SVG, to lie inside a page."""

import io
import math
import re
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

# Okabe and Ito's, which most colour-blind readers tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_MOST_POINTS = 400
_WIDE_RANGE = 20  # from this ratio on, a logarithmic axis shows the late steps too

Series = tuple[str, bool, Sequence[tuple[float, float]]]  # a colour, whether it is of validations, and its points


def plot(series: Sequence[Series], may_be_logarithmic: bool, name: str) -> str:
    """It holds numbers only, so no user's text goes through matplotlib. `name` keeps its ids from other plots'."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9}):
        figure = Figure((5.2, 2.7), layout="constrained")
        axes, every = figure.subplots(), [value for *_, points in series for _, value in points]
        for colour, is_validation, points in series:
            parts = np.array_split(
                np.array(points, float), math.ceil(len(points) / math.ceil(len(points) / _MOST_POINTS))
            )
            steps, values = np.array([part.mean(0) for part in parts]).T
            marker = "o" if is_validation or len(steps) == 1 else ""
            axes.plot(
                steps, values, "--" if is_validation else "-", color=colour, marker=marker, markersize=3, linewidth=1.2
            )
        if may_be_logarithmic and 0 < _WIDE_RANGE * min(every) < max(every):
            axes.set_yscale("log")
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(bottom=min(0, *every))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}"))
        axes.set_xlabel("step")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return re.sub(r' id="\w+\.?\w*_\d+"', "", text.getvalue()[text.getvalue().index("<svg") :])
