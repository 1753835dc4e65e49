"""`status`: how a run stands, and the next command to type."""

import shlex
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from rich.filesize import decimal

from accel_asr.reporting import tables
from accel_asr.reporting.advice import advice
from accel_asr.reporting.run_view import RunView
from accel_asr.reporting.terminal import format_scores, format_step
from accel_asr.run_dir import consent
from accel_asr.utils.text import format_list

_MOST_CHECKPOINTS = 20


def status_fields(view: RunView) -> dict[str, Any]:
    (status, reason), train, starts = view.standing, view.events("train"), view.events("start")
    return {
        "path": str(view.run.path),
        "status": status,
        "reason": reason,
        "step": view.step,
        "steps": starts[-1].get("steps") if starts else None,
        "epoch": train[-1].get("epoch") if train else None,
        "train": train[-1] if train else None,
        "valid": view.latest("valid"),
        "test": view.latest("test"),
        "metric": view.metric,
        "best": view.best,
        "checkpoints": view.checkpoints,
        "average": view.average,
        "result": _result(view),
        "advice": [text for _, text in advice(train, view.ranking_validations)] if status != "finished" else [],
        "next": _next_command(view, status),
    }


def _result(view: RunView) -> dict[str, Any] | None:
    if (result := view.result) is None:
        return None
    checkpoint = result.checkpoint
    return {"path": str(checkpoint.path), "scores": checkpoint.state.scores, "lost_to_base": result.lost_to_base}


def _next_command(view: RunView, status: str) -> str:
    if status == "running":
        return f"touch {shlex.quote(str(view.run.stop_file))}"
    if status == "finished":
        return consent.transcribe_command(view.run.path, view.settings)
    ranks = (view.events("start") or [{}])[-1].get("world_size", 1)
    program = "accel-asr" if ranks == 1 else "accelerate launch -m accel_asr"
    return f"{program} {consent.resume_command(view.run.path, view.settings)}"


def format_status(view: RunView) -> Iterator[str]:
    found = status_fields(view)
    where = f"step {found['step']:,}" + (f" of {found['steps']:,}" if found["steps"] else "")
    where += f", epoch {found['epoch']}" if found["epoch"] else ""
    why = {"stopped": " by ", "failed": ": ", "finished": " early, by "}.get(found["status"], "") + found["reason"]
    yield f"{view.run.path}\n{found['status'].capitalize()} at {where}{why if found['reason'] else ''}"
    if found["status"] == "running" and (log := view.run.log_file).exists():
        yield f"Its last line is {timedelta(seconds=max(round(time.time() - log.stat().st_mtime), 0))} old."
    if found["train"]:
        yield format_step(found["train"])
    yield from (f"Advice: {text}" for text in found["advice"])
    for title, name in (("training", "loss"), ("validation", view.metric)):
        drawn = tables.curve(f"{title} {name}", view.curve(name, title == "validation"))
        yield from ["", *drawn] if drawn else ()
    yield ""
    yield from _checkpoint_lines(found)
    if result := view.result:
        yield f"result: {result.checkpoint.path.name}  {format_scores(result.checkpoint.state.scores)}".rstrip()
        yield from [result.lost_to_base_message] if result.lost_to_base else []
    yield from (
        f"test {one.get('set')}: {format_scores(one)}{view.other_weights(one)}".replace("test test:", "test:")
        for one in found["test"]
    )
    purpose = {"running": "To save and stop it", "finished": "To use the model"}.get(found["status"], "To continue")
    yield f"\n{purpose}:\n  {found['next']}"


def _checkpoint_lines(found: dict[str, Any]) -> Iterator[str]:
    best, every = found["best"], found["checkpoints"]
    if not every:
        yield "It has no checkpoint yet."
        return
    shown = [one for one in every if one in every[-_MOST_CHECKPOINTS:] or one == best]
    names, headings = tables.score_columns([one["scores"] for one in shown])
    rows = (
        [
            one["path"].rpartition("/")[2],
            decimal(one["bytes"]),
            *tables.score_cells(one["scores"], names),
            "damaged" if "damage" in one else "best" * (one == best),
        ]
        for one in shown
    )
    yield tables.as_text(tables.table(["checkpoint", "size", *headings, ""], rows))
    yield from [f"and {len(every) - len(shown):,} earlier ones"] * (len(shown) < len(every))
    if average := found["average"]:
        yield f"average, {decimal(average['bytes'])}: steps {format_list(average.get('averaged', []), 10)}"
