"""What a run's folder says of it, live or not. Nothing here writes, waits for the run, or imports torch."""

import contextlib
import fcntl
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from accel_asr.checkpoint import ranking
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import JOB_FILE, Checkpoint
from accel_asr.checkpoint.result import RunResult, result_of
from accel_asr.checkpoint.state import DamagedError, Validation
from accel_asr.checkpoint.store import AVERAGE, CheckpointStore, is_checkpoint
from accel_asr.errors import UserError
from accel_asr.job.source import JobSource, flatten
from accel_asr.job.values import absolute, job_path
from accel_asr.run_dir.folder import LOCK_FILE, RunFolder, RunRecord
from accel_asr.run_dir.metrics import METRICS_FILE, read_metrics
from accel_asr.utils.text import format_list

Line = dict[str, Any]


def _is_run(path: Path) -> bool:
    return path.is_dir() and bool(CheckpointStore(path).steps() or RunFolder(path).record())


def find_run(path: Path) -> Path:
    """A run, or a job file or its folder."""
    path = absolute(path)
    job_file = path if path.is_file() else path / JOB_FILE
    if not _is_run(path) and job_file.is_file() and not is_checkpoint(path):
        source = JobSource(job_file)
        if isinstance(output_dir := source.table.get("output_dir"), str) and output_dir.strip():
            path = job_path(output_dir, source.folder)
    if not _is_run(path):
        fault = "holds no checkpoints/step-*" if path.exists() else "does not exist"
        raise UserError(f"{path} {fault}. Give a run's folder.")
    return path


@dataclass(frozen=True)
class RunView:
    path: Path

    @cached_property
    def standing(self) -> tuple[str, str]:
        """Its status, and the reason. The lock is tried first, since a run ends its record before it lets go."""
        is_live, record = self._is_live(), RunFolder(self.path).record() or RunRecord(began_with="", given=[])
        if is_live:
            return "running", ""
        return ("stopped", "a kill or a crash") if record.status == "running" else (record.status, record.reason)

    def _is_live(self) -> bool:
        try:
            with (self.path / LOCK_FILE).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        except OSError:  # without locks, the record has the last word
            record = RunFolder(self.path).record()
            return record is not None and record.status == "running"
        return False

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(JobSource(self.path / JOB_FILE).table) if (self.path / JOB_FILE).exists() else {}

    @property
    def metric(self) -> str:
        return "wer" if (name := str(self.settings.get("checkpoint.metric", "auto"))) == "auto" else name

    @cached_property
    def _lines(self) -> list[Line]:
        return read_metrics(self.path / METRICS_FILE)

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
        store = CheckpointStore(self.path)
        lines = [line for step in store.steps() if (line := _described(store.path(step), step))]
        ranked = store.retry_if_pruned(lambda: comparable_checkpoints(self.path, lambda _: None))
        scores = {checkpoint.state.step: checkpoint.state.scores for checkpoint in ranked}
        return [line | {"scores": scores.get(line["step"], line["scores"])} for line in lines]

    @property
    def average(self) -> Line | None:
        return _described(self.path / AVERAGE, 0)

    @cached_property
    def result(self) -> RunResult | None:
        try:
            return CheckpointStore(self.path).retry_if_pruned(
                lambda: result_of(self.path, lambda _: None, verify=False)
            )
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
