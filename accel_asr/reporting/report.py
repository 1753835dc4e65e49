"""Writes the page of `accel-asr report`: one self-contained HTML file with the curves and errors of one or more runs.

This module gathers the values, and the Jinja template `report.html` lays them out. A run's job is its settings, and a
family is a type of model, such as Whisper.
"""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accel_asr import scoring
from accel_asr.checkpoint.lookup import find_run
from accel_asr.reporting import plots
from accel_asr.reporting.formatting import format_score, format_scores
from accel_asr.reporting.mistakes import ErrorAnalysis, analyse_errors
from accel_asr.reporting.pages import render_page
from accel_asr.reporting.run_view import RunView
from accel_asr.reporting.scored_audio import find_utterances
from accel_asr.run_dir import outputs
from accel_asr.run_dir.hypotheses import read_hypotheses
from accel_asr.utils.text import format_count

# The title of each kind of set, by the "event" of its lines in `metrics.jsonl`. The page shows them in this order.
_SET_TITLES = {"test": "the test set", "valid": "the validation set"}


@dataclass(frozen=True)
class _RunSummary:
    """A run's row in the table at the top of the page, and its sections on errors further down."""

    name: str
    colour: str
    model: str
    status: str
    step: str
    best_validation: str
    test_scores: list[str]
    errors_by_set: dict[str, ErrorAnalysis]  # by the set's title


@dataclass(frozen=True)
class _Chart:
    """One of the page's plots: which field of `metrics.jsonl` it shows, and from which lines."""

    title: str
    note: str
    field: str
    from_training: bool = False
    from_validation: bool = False


def write_report(paths: Sequence[Path], target: Path, with_audio: bool = True) -> str:
    """Writes the report of the runs at `paths` to `target`, and returns a line to tell the user so."""
    views = [RunView(run) for run in dict.fromkeys(map(find_run, paths))]
    output = outputs.claim_file(target, "report")  # raises if that would overwrite anything but an earlier report
    common_folder = Path(os.path.commonpath([view.run.path.parent for view in views]))
    colours = list(itertools.islice(itertools.cycle(plots.COLOURS), len(views)))
    summaries = [
        _summarise_run(view, str(view.run.path.relative_to(common_folder)), colour, with_audio)
        for view, colour in zip(views, colours, strict=True)
    ]
    page = render_page(
        "report.html",
        runs=summaries,
        plots=list(_draw_charts(views, colours)),
        differences=_differing_settings(views),
    )
    output.write(page)
    return f"Wrote the report of {format_count(len(views), 'run')} to {target}"


def _summarise_run(view: RunView, name: str, colour: str, with_audio: bool) -> _RunSummary:
    settings = view.settings
    # The key that tells a family's models apart depends on the family. If it is a path, only its last part is shown.
    variant = settings.get("model.pretrained") or settings.get("model.llm") or settings.get("model.size") or ""
    return _RunSummary(
        name=name,
        colour=colour,
        model=f"{settings.get('model.family', '')} {Path(str(variant)).name}",
        status=view.status.name,
        step=f"{view.step:,}",
        best_validation=_format_best_validation(view),
        test_scores=list(_format_test_scores(view)),
        errors_by_set=_analyse_sets(view, with_audio),
    )


def _format_best_validation(view: RunView) -> str:
    """Returns the validation score of the run's result, or "" if nothing has been validated.

    The result is the run's average of checkpoints or its best single checkpoint, whichever validates better.
    """
    metric = view.metric
    if view.result is not None:
        state = view.result.checkpoint.state
        if state.averaged and state.scores.get(metric) is not None:
            return f"{format_score(metric, state.scores[metric])} in the average"
    best = view.best
    if best is None:
        return ""
    return f"{format_score(metric, best['scores'][metric])} at step {best['step']:,}"


def _format_test_scores(view: RunView) -> Iterator[str]:
    for line in view.latest_of_each_set("test"):
        scores = format_scores(line) + view.outdated_test_note(line)
        # A set that the job gives no name is called "test".
        yield scores if line["set"] == "test" else f"{line['set']}: {scores}"


def _analyse_sets(view: RunView, with_audio: bool) -> dict[str, ErrorAnalysis]:
    """Returns the error analysis of each test and validation set that has stored hypotheses, by the set's title."""
    analyses = {}
    for event, role_title in _SET_TITLES.items():
        for line in view.latest_of_each_set(event):
            set_name = line["set"]
            rows = list(read_hypotheses(view.run, event, set_name))
            if not rows:
                continue
            # A set that the job gives no name is called "test" or "valid", like its event.
            title = role_title if set_name == event else f"{role_title} {set_name}"
            find_in_set = partial(find_utterances, view.run, event, set_name) if with_audio else None
            analyses[title] = analyse_errors(rows, line["normalizer"], find_in_set)
    return analyses


def _draw_charts(views: Sequence[RunView], colours: Sequence[str]) -> Iterator[tuple[_Chart, str]]:
    """Yields each chart that has any points, with its SVG."""
    # Each run asks for a chart of the error rate that ranks its checkpoints, or of the WER if it ranks by loss or acc.
    rates = dict.fromkeys(view.metric if view.metric in scoring.RATES else "wer" for view in views)
    charts = [
        _Chart("Loss", "training solid, validation dashed", "loss", from_training=True, from_validation=True),
        *(_Chart(f"Validation {rate.upper()}", "percent", rate, from_validation=True) for rate in rates),
        _Chart("Learning rate", "", "lr", from_training=True),
        _Chart("Throughput", "audio seconds a second", "audio_seconds_per_second", from_training=True),
    ]
    for chart in charts:
        curves = []
        for view, colour in zip(views, colours, strict=True):
            if chart.from_training:
                curves.append(plots.Curve(view.curve(chart.field, of_validations=False), colour, is_validation=False))
            if chart.from_validation:
                curves.append(plots.Curve(view.curve(chart.field, of_validations=True), colour, is_validation=True))
        curves = [curve for curve in curves if curve.points]
        if curves:
            # Losses and error rates, which are what validations measure, can fall by orders of magnitude.
            yield chart, plots.plot(curves, allow_log_scale=chart.from_validation, name=chart.field)


def _differing_settings(views: Sequence[RunView]) -> dict[str, list[str]]:
    """Returns the job keys whose values differ between the runs, with each run's value as text."""
    has_several_families = len({view.settings.get("model.family") for view in views}) > 1
    differences = {}
    for key in dict.fromkeys(key for view in views for key in view.settings):
        if key == "output_dir":  # the runs' names already show their folders
            continue
        is_in_every_run = all(key in view.settings for view in views)
        if has_several_families and key.startswith("model.") and not is_in_every_run:
            continue  # each family has dozens of keys of its own, which would bury the rest
        values = [_format_setting(view, key) for view in views]
        if len(set(values)) > 1:
            differences[key] = values
    return differences


def _format_setting(view: RunView, key: str) -> str:
    if key not in view.settings:
        return "not set"
    return json.dumps(view.settings[key], ensure_ascii=False, default=str)
