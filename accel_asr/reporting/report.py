"""`report`: runs as one HTML page that needs nothing else."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from accel_asr import __version__, scoring
from accel_asr.checkpoint.lookup import find_run
from accel_asr.reporting import plots
from accel_asr.reporting.mistakes import mistakes
from accel_asr.reporting.run_view import RunView
from accel_asr.reporting.scored_audio import find_utterances
from accel_asr.reporting.terminal import format_score, format_scores
from accel_asr.run_dir import outputs
from accel_asr.run_dir.hypotheses import read_hypotheses
from accel_asr.utils.text import format_count, printable


def write_report(paths: Sequence[Path], target: Path, with_audio: bool = True) -> str:
    """Returns what was done, in words."""
    views = [RunView(path) for path in dict.fromkeys(map(find_run, paths))]
    output = outputs.claim_file(target, "report")
    top = Path(os.path.commonpath([one.run.path.parent for one in views]))
    colours = list(itertools.islice(itertools.cycle(plots.COLOURS), len(views)))
    runs = [
        _described(view, with_audio) | {"name": view.run.path.relative_to(top), "colour": colour}
        for view, colour in zip(views, colours, strict=True)
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, finalize=_visible)
    template = environment.from_string((resources.files("accel_asr.reporting") / "report.html").read_text("utf-8"))
    page = template.render(
        version=__version__, runs=runs, plots=list(_plots(views, colours)), differences=_differences(views)
    )
    output.write(page.encode(errors="backslashreplace"))
    return f"Wrote the report of {format_count(len(views), 'run')} to {target}"


def _visible(value: object) -> object:
    return value if hasattr(value, "__html__") else printable(str(value))


def _described(view: RunView, with_audio: bool) -> dict[str, Any]:
    settings, best, sets = view.settings, view.best, []
    for event in ("test", "valid"):
        for line in view.latest(event):
            name = str(line.get("set"))
            if rows := list(read_hypotheses(view.run, event, name)):
                title = {"test": "the test set", "valid": "the validation set"}[event] + f" {name}" * (name != event)
                normalizer = str(line.get("normalizer", "basic"))
                find = partial(find_utterances, view.run, event, name) if with_audio else None
                sets.append({"title": title, **mistakes(rows, normalizer, find)})
    tests = {str(one.get("set")): format_scores(one) + view.other_weights(one) for one in view.latest("test")}
    validation = f"{format_score(view.metric, best['scores'][view.metric])} at step {best['step']:,}" if best else ""
    state = view.result.checkpoint.state if view.result else None
    if state and state.averaged and state.scores.get(view.metric) is not None:
        validation = f"{format_score(view.metric, state.scores[view.metric])} in the average"
    kind = settings.get("model.pretrained") or settings.get("model.llm") or settings.get("model.size") or ""
    return {
        "model": f"{settings.get('model.family', '')} {Path(str(kind)).name}",
        "status": view.standing[0],
        "step": f"{view.step:,}",
        "best": validation,
        "tests": [scores if name == "test" else f"{name}: {scores}" for name, scores in tests.items()],
        "sets": sets,
    }


def _plots(views: Sequence[RunView], colours: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    rates = dict.fromkeys(one.metric if one.metric in scoring.RATES else "wer" for one in views)
    charts = [
        ("Loss", "training solid, validation dashed", "loss", (False, True)),
        *((f"Validation {rate.upper()}", "percent", rate, (True,)) for rate in rates),
        ("Learning rate", "", "lr", (False,)),
        ("Throughput", "audio seconds a second", "audio_seconds_per_second", (False,)),
    ]
    for title, note, name, kinds in charts:
        series = [
            (colour, is_validation, points)
            for view, colour in zip(views, colours, strict=True)
            for is_validation in kinds
            if (points := view.curve(name, is_validation))
        ]
        if series:
            yield title, note, plots.plot(series, True in kinds, name)


def _differences(views: Sequence[RunView]) -> list[tuple[str, list[str]]]:
    keys = dict.fromkeys(key for one in views for key in one.settings if key != "output_dir")
    if len({one.settings.get("model.family") for one in views}) > 1:  # each family has dozens of keys of its own
        keys = {key: None for key in keys if not key.startswith("model.") or all(key in one.settings for one in views)}
    shown = {
        key: [
            json.dumps(one.settings[key], ensure_ascii=False, default=str) if key in one.settings else "not set"
            for one in views
        ]
        for key in keys
    }
    return [(key, values) for key, values in shown.items() if len(set(values)) > 1]
