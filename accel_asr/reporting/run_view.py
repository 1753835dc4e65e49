"""What a run's folder says of it, live or not. Nothing here writes, waits for the run, or imports torch."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from accel_asr.checkpoint import ranking
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.result import RunResult, find_result
from accel_asr.checkpoint.state import DamagedError, Validation
from accel_asr.checkpoint.store import retry_if_pruned
from accel_asr.errors import UserError
from accel_asr.job.source import JobSource, flatten
from accel_asr.run_dir import lock
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.metrics import read_metrics
from accel_asr.run_dir.status import RunRecord, read_record
from accel_asr.utils.text import format_list

Line = dict[str, Any]


@dataclass(frozen=True)
class RunView:
    run: RunDir

    @cached_property
    def standing(self) -> tuple[str, str]:
        """Its status, and the reason. The lock is tried first, since a run ends its record before it lets go."""
        is_live, record = lock.is_live(self.run), read_record(self.run) or RunRecord(began_with="", given=[])
        if is_live:
            return "running", ""
        return ("stopped", "a kill or a crash") if record.status == "running" else (record.status, record.reason)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(JobSource(self.run.job_file).table) if self.run.job_file.exists() else {}

    @property
    def metric(self) -> str:
        return "wer" if (name := str(self.settings.get("checkpoint.metric", "auto"))) == "auto" else name

    @cached_property
    def _lines(self) -> list[Line]:
        return read_metrics(self.run)

    def events(self, event: str) -> list[Line]:
        return [one for one in self._lines if one["event"] == event]

    @property
    def ranking_validations(self) -> list[Line]:
        """Those of the first set."""
        lines = self.events("valid")
        return [one for one in lines if one.get("set") == lines[0].get("set")]

    def curve(self, name: str, of_validations: bool) -> list[tuple[int, float]]:
        lines = self.ranking_validations if of_validations else self.events("train")
        return [(one["step"], one[name]) for one in lines if isinstance(one.get(name), int | float)]

    @property
    def step(self) -> int:
        steps = [one["step"] for one in self._lines if one["event"] != "start"]
        return max([*steps, *(one["step"] for one in self.checkpoints)], default=0)

    @cached_property
    def checkpoints(self) -> list[Line]:
        lines = [line for step in self.run.checkpoint_steps() if (line := _described(self.run.checkpoint(step), step))]
        ranked = retry_if_pruned(self.run, lambda: comparable_checkpoints(self.run, lambda _: None))
        scores = {checkpoint.state.step: checkpoint.state.scores for checkpoint in ranked}
        return [line | {"scores": scores.get(line["step"], line["scores"])} for line in lines]

    @property
    def average(self) -> Line | None:
        return _described(self.run.average, 0)

    @cached_property
    def result(self) -> RunResult | None:
        try:
            return retry_if_pruned(self.run, lambda: find_result(self.run, lambda _: None, verify=False))
        except UserError:
            return None

    def latest(self, event: str) -> list[Line]:
        """The latest such line of each set."""
        return list({line.get("set"): line for line in self.events(event)}.values())

    def other_weights(self, test: Line) -> str:
        """To put after a test's scores, where they are not the result's."""
        state, steps = self.result and self.result.checkpoint.state, test.get("steps")
        if not state or not isinstance(steps, list) or steps == state.weight_steps:
            return ""
        return f"  (of an earlier result, from steps {format_list(steps, 10)})"

    @property
    def best(self) -> Line | None:
        after = self.checkpoints[-1].get("ranked_after", 0) if self.checkpoints else 0
        ranked = {one["step"]: one for one in self.checkpoints if one["step"] > after}
        steps = ranking.best_first((Validation(step=n, scores=one["scores"]) for n, one in ranked.items()), self.metric)
        return ranked[steps[0]] if steps else None


def _described(path: Path, step: int) -> Line | None:
    """None for one that a live run has just pruned."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        found: Line = {"path": str(path), "step": step, "bytes": sum(one.stat().st_size for one in path.iterdir())}
        try:
            state = Checkpoint.open(path).state
        except DamagedError as error:
            return found | {"scores": {}, "damage": str(error)} if path.exists() else None
        more = {"averaged": state.averaged} if state.averaged else {"ranked_after": state.ranked_after}
        return found | {"step": state.step, "scores": state.scores, **more}
    return None
