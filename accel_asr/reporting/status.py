"""The output of `accel-asr status`: how far a run has come, its checkpoints, and the command to type next."""

import shlex
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from accel_asr.reporting import tables
from accel_asr.reporting.advice import find_advice
from accel_asr.reporting.formatting import format_scores, format_step
from accel_asr.reporting.run_view import MAX_LISTED_STEPS, CheckpointInfo, RunView
from accel_asr.reporting.text_plot import draw_curve
from accel_asr.run_dir import consent
from accel_asr.utils.text import format_list

_MAX_CHECKPOINT_ROWS = 20

# The words that join the headline to the reason why the run ended. A finished run has a reason only if it ended early.
_REASON_PREFIXES = {
    "stopped": " by ",  # Stopped at step 1,200 of 4,000, epoch 3 by the stop file
    "failed": ": ",  # Failed at step 1,200 of 4,000, epoch 3: <the error>
    "finished": " early, by ",  # Finished at step 1,200 of 4,000, epoch 3 early, by train.patience
}
# The heading above the command that `status` suggests, for each status.
_NEXT_COMMAND_HEADINGS = {
    "running": "To save and stop it",
    "stopped": "To continue",
    "failed": "To continue",
    "finished": "To use the model",
}


def status_fields(view: RunView) -> dict[str, Any]:
    """Returns the fields that `status --json` prints."""
    status = view.status
    train_lines = view.events("train")
    start_lines = view.events("start")  # `metrics.jsonl` has one for each launch of training
    advice = [] if status.name == "finished" else list(find_advice(train_lines, view.first_set_validations))
    return {
        "path": str(view.run.path),
        "status": status.name,
        "reason": status.reason,
        "step": view.step,
        "steps": start_lines[-1]["steps"] if start_lines else None,  # the planned total, as of the latest launch
        "epoch": train_lines[-1]["epoch"] if train_lines else None,
        "train": train_lines[-1] if train_lines else None,
        "valid": view.latest_of_each_set("valid"),
        "test": view.latest_of_each_set("test"),
        "metric": view.metric,
        "best": view.best,
        "checkpoints": view.checkpoints,
        "average": view.average,
        "result": _result_fields(view),
        "advice": [text for _, text in advice],
        "next": _next_command(view),
    }


def _result_fields(view: RunView) -> dict[str, Any] | None:
    """Describes the run's result: its average of checkpoints or its best checkpoint, whichever validates better.

    "lost_to_base" is true if the result validates worse than the model that the run started from, or exactly as well.
    """
    result = view.result
    if result is None:
        return None
    checkpoint = result.checkpoint
    return {"path": str(checkpoint.path), "scores": checkpoint.state.scores, "lost_to_base": result.lost_to_base}


def _next_command(view: RunView) -> str:
    """Returns the shell command that stops a live run, uses a finished one, or resumes any other."""
    if view.status.name == "running":
        return f"touch {shlex.quote(str(view.run.stop_file))}"
    # A run's settings may make it execute Python code or shell commands. `consent` adds the flags that permit that.
    if view.status.name == "finished":
        return consent.transcribe_command(view.run.path, view.settings)
    start_lines = view.events("start")
    had_several_ranks = bool(start_lines) and start_lines[-1]["world_size"] > 1
    program = "accelerate launch -m accel_asr" if had_several_ranks else "accel-asr"
    return f"{program} {consent.resume_command(view.run.path, view.settings)}"


def format_status(view: RunView) -> Iterator[str]:
    """Yields the lines that `status` prints."""
    fields = status_fields(view)
    yield fields["path"]
    yield _format_headline(fields)
    if fields["status"] == "running" and view.run.log_file.exists():
        log_age_seconds = max(round(time.time() - view.run.log_file.stat().st_mtime), 0)
        yield f"Its last line is {timedelta(seconds=log_age_seconds)} old."
    if fields["train"]:
        yield format_step(fields["train"])
    for text in fields["advice"]:
        yield f"Advice: {text}"
    yield from _format_curves(view)
    yield ""
    yield from _format_checkpoints(fields["checkpoints"], fields["best"], fields["average"])
    yield from _format_result_and_tests(view)
    yield ""
    yield f"{_NEXT_COMMAND_HEADINGS[fields['status']]}:"
    yield f"  {fields['next']}"


def _format_headline(fields: Mapping[str, Any]) -> str:
    """Returns a line such as "Stopped at step 1,200 of 4,000, epoch 3 by the stop file"."""
    text = f"{fields['status'].capitalize()} at step {fields['step']:,}"
    if fields["steps"]:
        text += f" of {fields['steps']:,}"
    if fields["epoch"]:
        text += f", epoch {fields['epoch']}"
    if fields["reason"]:
        text += _REASON_PREFIXES[fields["status"]] + fields["reason"]
    return text


def _format_curves(view: RunView) -> Iterator[str]:
    charts = [
        draw_curve("training loss", view.curve("loss", of_validations=False)),
        draw_curve(f"validation {view.metric}", view.curve(view.metric, of_validations=True)),
    ]
    for chart in charts:
        if chart:
            yield ""
            yield from chart


def _format_checkpoints(
    checkpoints: list[CheckpointInfo], best: CheckpointInfo | None, average: CheckpointInfo | None
) -> Iterator[str]:
    """Yields a table of the latest checkpoints and the best one, and a line about the average."""
    if not checkpoints:
        yield "It has no checkpoint yet."
        return
    latest = checkpoints[-_MAX_CHECKPOINT_ROWS:]
    shown = [info for info in checkpoints if info in latest or info == best]
    metrics = tables.metrics_to_show([info["scores"] for info in shown])
    rows = []
    for info in shown:
        scores = tables.score_cells(info["scores"], metrics)
        rows.append([Path(info["path"]).name, decimal(info["bytes"]), *scores, _checkpoint_marker(info, best)])
    yield tables.render(tables.build_table(["checkpoint", "size", *tables.score_headings(metrics), ""], rows))
    if len(shown) < len(checkpoints):
        yield f"and {len(checkpoints) - len(shown):,} earlier ones"
    if average:
        steps = format_list(average.get("averaged", []), MAX_LISTED_STEPS)  # a damaged average lists none
        blend = f", blended with {average['base_weight']:g} of the base" if average.get("base_weight") else ""
        yield f"average, {decimal(average['bytes'])}: steps {steps}{blend}"


def _checkpoint_marker(info: CheckpointInfo, best: CheckpointInfo | None) -> str:
    if "damage" in info:
        return "damaged"
    return "best" if info == best else ""


def _format_result_and_tests(view: RunView) -> Iterator[str]:
    """Yields which checkpoint or average is the run's result, and the latest scores on each test set."""
    result = view.result
    if result is not None:
        yield f"result: {result.checkpoint.path.name}  {format_scores(result.checkpoint.state.scores)}".rstrip()
        if result.lost_to_base:  # it validates no better than the model that the run started from
            yield result.lost_to_base_message
    for line in view.latest_of_each_set("test"):
        label = "test" if line["set"] == "test" else f"test {line['set']}"  # an unnamed set is called "test"
        yield f"{label}: {format_scores(line)}{view.outdated_test_note(line)}"
