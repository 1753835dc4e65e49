"""Reads what a run's folder says about the run, for `status` and `report`.

The run may be training meanwhile, and deleting ("pruning") its older checkpoints. Nothing here writes, waits for the
run, or imports torch.

Checkpoints are ranked by their score on the first validation set. A resume *restarts the ranking* when later scores
cannot be compared with earlier ones, as with new validation data. The *average* is the mean of several checkpoints'
weights, and the run's *result* is the average or the best checkpoint, whichever validates better.
"""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from accel_asr.checkpoint import ranking
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.result import RunResult, find_result
from accel_asr.checkpoint.state import DamagedError, Validation
from accel_asr.checkpoint.store import ignore_warning, retry_if_pruned
from accel_asr.errors import UserError
from accel_asr.job.source import JobSource, flatten
from accel_asr.reporting.comparison import scores_these_weights
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.lock import is_live
from accel_asr.run_dir.metrics import MetricsLine, read_metrics
from accel_asr.run_dir.status import Status, read_record
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

MAX_LISTED_STEPS = 10

# A checkpoint or an average as `status --json` prints it. It has "path", "step", "bytes" and "scores", and one of:
# - "ranked_after", in a checkpoint: the step at which the ranking had last restarted, or 0 if it never had;
# - "averaged", in an average: the steps of the checkpoints that went into it, with "base_weight";
# - "damage", in either: why its `state.json` cannot be read.
CheckpointInfo = dict[str, Any]


class CurrentStatus(NamedTuple):
    """Whether the run is training now, and if not, how and why it ended."""

    name: Status
    reason: str


@dataclass(frozen=True)
class RunView:
    """A read-only view of a run. Its files are read when first needed, and most are then cached."""

    run: RunDir

    @cached_property
    def status(self) -> CurrentStatus:
        # A live run holds a lock file, and writes its final status to `run.json` before it unlocks. So the lock is
        # tested first. If it is free and that record still says "running", the process died without warning.
        if is_live(self.run):
            return CurrentStatus("running", "")
        record = read_record(self.run)
        if record is None or record.status == "running":
            return CurrentStatus("stopped", "a kill or a crash")
        return CurrentStatus(record.status, record.reason)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's job (its settings) under keys such as "optim.lr", or an empty dict if the job file is lost."""
        if not self.run.job_file.exists():
            return {}
        return flatten(JobSource(self.run.job_file).table)

    @property
    def metric(self) -> str:
        """The metric that ranks the run's checkpoints.

        Training stores the job with "auto" already replaced by WER or CER, depending on the data. If the stored job
        names no metric all the same, or is lost, WER is assumed, because the data is not read here.
        """
        metric = str(self.settings.get("checkpoint.metric", "auto"))
        return "wer" if metric == "auto" else metric

    @cached_property
    def _metrics(self) -> list[MetricsLine]:
        return read_metrics(self.run)

    def events(self, event: str) -> list[MetricsLine]:
        """Returns the metrics lines of one event, such as "train", oldest first."""
        return [line for line in self._metrics if line["event"] == event]

    def latest_of_each_set(self, event: str) -> list[MetricsLine]:
        """Returns the latest "valid" or "test" line of each set."""
        return list({line["set"]: line for line in self.events(event)}.values())

    @property
    def first_set_validations(self) -> list[MetricsLine]:
        """The "valid" lines of the first validation set, which is the one that ranks the checkpoints."""
        lines = self.events("valid")
        return [line for line in lines if line["set"] == lines[0]["set"]]

    def curve(self, field: str, of_validations: bool) -> list[tuple[int, float]]:
        """Returns the (step, value) points of one field, from `first_set_validations` or from the "train" lines."""
        lines = self.first_set_validations if of_validations else self.events("train")
        return [(line["step"], line[field]) for line in lines if isinstance(line.get(field), int | float)]

    @property
    def step(self) -> int:
        """The last step that was logged or saved."""
        # A resume from an earlier checkpoint removes the lines of later steps, but keeps the "start" lines that mark
        # each launch. So a "start" line may have a step that the run has since undone.
        logged_steps = [line["step"] for line in self._metrics if line["event"] != "start"]
        saved_steps = [info["step"] for info in self.checkpoints]
        return max(logged_steps + saved_steps, default=0)

    @cached_property
    def checkpoints(self) -> list[CheckpointInfo]:
        """All checkpoints, oldest first.

        A run that was resumed under a newer release may hold error rates that were computed in an older way. Such rates
        must not win the ranking, so they are replaced by None in the checkpoints since the ranking last restarted.
        """
        infos = []
        for step in self.run.checkpoint_steps():
            if info := _read_checkpoint_info(self.run.checkpoint(step), step_if_damaged=step):
                infos.append(info)
        comparable = retry_if_pruned(self.run, lambda: comparable_checkpoints(self.run, ignore_warning))
        scores_by_step = {checkpoint.state.step: checkpoint.state.scores for checkpoint in comparable}
        return [info | {"scores": scores_by_step.get(info["step"], info["scores"])} for info in infos]

    @property
    def average(self) -> CheckpointInfo | None:
        """The run's average, or None if it has none. A damaged one gets step 0, since its folder's name has no step."""
        return _read_checkpoint_info(self.run.average, step_if_damaged=0)

    @property
    def best(self) -> CheckpointInfo | None:
        """The best checkpoint since the ranking last restarted, or None if none has a score."""
        if not self.checkpoints:
            return None
        restart_step = self.checkpoints[-1].get("ranked_after", 0)  # a damaged checkpoint lacks the key
        by_step = {info["step"]: info for info in self.checkpoints if info["step"] > restart_step}
        validations = [Validation(step=step, scores=info["scores"]) for step, info in by_step.items()]
        steps = ranking.best_first(validations, self.metric)
        return by_step[steps[0]] if steps else None

    @cached_property
    def result(self) -> RunResult | None:
        """The better of the run's average and its best checkpoint, or None if it has neither."""
        try:
            return retry_if_pruned(self.run, lambda: find_result(self.run, ignore_warning, verify=False))
        except UserError as error:
            logger.debug("%s has no result: %s", self.run, error)
            return None

    def outdated_test_note(self, test_line: MetricsLine) -> str:
        """Returns a note to put after a test's scores if the result has changed since the test, or else ""."""
        if self.result is None or scores_these_weights(test_line, self.result.checkpoint.state):
            return ""
        # In a "test" line, "steps" lists the steps that the tested weights came from: one, or several for an average.
        blend = f" with a base weight of {test_line['base_weight']}" if "base_weight" in test_line else ""
        return f"  (of an earlier result, from steps {format_list(test_line['steps'], MAX_LISTED_STEPS)}{blend})"


def _read_checkpoint_info(path: Path, step_if_damaged: int) -> CheckpointInfo | None:
    """Describes the checkpoint or average at `path`. Returns None if it is gone, as it is once a live run prunes it.

    The step is read from its `state.json`. If that file is damaged, `step_if_damaged` is reported instead.
    """
    try:
        size = sum(file.stat().st_size for file in path.iterdir())
        state = Checkpoint.open(path).state
    except (FileNotFoundError, NotADirectoryError):
        return None
    except DamagedError as error:
        if not path.exists():
            return None
        return {"path": str(path), "step": step_if_damaged, "bytes": size, "scores": {}, "damage": str(error)}
    info = {"path": str(path), "step": state.step, "bytes": size, "scores": state.scores}
    if state.averaged:
        return info | {"averaged": state.averaged, "base_weight": state.base_weight}
    return info | {"ranked_after": state.ranked_after}
