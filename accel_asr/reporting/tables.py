"""Builds tables for the terminal with rich.

Every cell is wrapped in `rich.text.Text`, so that brackets in a user's transcript or path are never read as markup.
"""

import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from accel_asr.reporting.formatting import METRIC_LABELS, format_score_value, shown_metrics
from accel_asr.utils.text import printable

_WIDTH_WITHOUT_TERMINAL = 200  # for a pipe or a file, where rich's default of 80 would cut cells short


def single_line(value: object, style: str = "") -> Text:
    """Returns the value as literal text on one line, which is cut short with an ellipsis if it does not fit."""
    return Text(printable(str(value)).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")


def build_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Returns a table whose first column is aligned left, for names, and whose others are aligned right."""
    table = Table(box=None, header_style="dim", pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(single_line(heading), justify="left" if column == 0 else "right")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else single_line(cell) for cell in row))
    return table


def metrics_to_show(all_scores: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the metrics that need a column, given the scores of every row."""
    return [metric for metric in METRIC_LABELS if any(metric in shown_metrics(scores) for scores in all_scores)]


def score_headings(metrics: Sequence[str]) -> list[str]:
    return [METRIC_LABELS[metric] for metric in metrics]


def score_cells(scores: Mapping[str, Any], metrics: Sequence[str]) -> list[str]:
    """Returns one row's cell for each metric. The cell is empty if the row lacks that score."""
    return ["" if scores.get(metric) is None else format_score_value(metric, scores[metric]) for metric in metrics]


def render(table: Table) -> str:
    """Returns the table as plain text with no colours, at the terminal's width."""
    output = io.StringIO()
    width = Console().width if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL
    Console(file=output, width=width).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
