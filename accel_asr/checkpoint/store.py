"""Lists, verifies, moves and prunes the checkpoints of a run.

Other commands may read a run while it trains, so a checkpoint can be pruned at any moment. See `retry_if_pruned`.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from accel_asr.checkpoint import ranking
from accel_asr.checkpoint.folder import Checkpoint, checkpoint_job_file
from accel_asr.checkpoint.state import DamagedError, State, Validation
from accel_asr.errors import UserError
from accel_asr.job import CheckpointSection
from accel_asr.job.source import JobSource
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import disk

logger = logging.getLogger(__name__)

_MAX_RETRIES = 50  # arbitrary; it only ends the retries if a run keeps saving faster than it can be read

Warn = Callable[[str], None]  # shows a warning to the user
T = TypeVar("T")


def ignore_warning(text: str) -> None:
    """A `Warn` for callers that do not show warnings."""
    logger.debug("%s", text)


def find_newest_valid(run: RunDir, after_step: int = -1) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Returns the newest undamaged checkpoint after `after_step`, or None, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    for step in reversed(run.checkpoint_steps()):
        if step <= after_step:
            break
        path = run.checkpoint(step)
        try:
            return Checkpoint.open(path).verify(optimizer=True), damaged
        except DamagedError as error:
            damaged[path] = str(error)
    return None, damaged


def checkpoints_in_ranking(run: RunDir, warn: Warn) -> list[Checkpoint]:
    """Returns the checkpoints since the ranking last restarted, newest first. Only their `state.json` is verified.

    A resume restarts the ranking when later scores cannot be compared with earlier ones, as with new validation data.
    The newest checkpoint is included even if it was saved at the step of that restart, so that the run has a model.
    """
    checkpoints = []
    for step in reversed(run.checkpoint_steps()):
        with _skip_if_damaged(run.checkpoint(step), warn):
            checkpoints.append(Checkpoint.open(run.checkpoint(step)))
    if not checkpoints:
        return []
    newest, *older = checkpoints
    return [newest, *(checkpoint for checkpoint in older if checkpoint.state.step > newest.state.ranked_after)]


def skip_damaged(checkpoints: Iterable[Checkpoint], warn: Warn) -> Iterator[Checkpoint]:
    """Yields the checkpoints that match their checksums. Each is verified only when it is asked for."""
    for checkpoint in checkpoints:
        with _skip_if_damaged(checkpoint.path, warn):
            yield checkpoint.verify()


@contextlib.contextmanager
def _skip_if_damaged(path: Path, warn: Warn) -> Iterator[None]:
    """Turns a `DamagedError` in the block into a warning, unless the whole checkpoint is gone."""
    try:
        yield
    except DamagedError as error:
        if not path.exists():
            raise  # a live run has pruned it, so `retry_if_pruned` will find newer ones to choose from
        warn(f"{error} That checkpoint is passed over.")


def rank_checkpoints(checkpoints: Iterable[Checkpoint], metric: str) -> list[Checkpoint]:
    """Returns the checkpoints that have a score for `metric`, best first."""
    by_step = {checkpoint.state.step: checkpoint for checkpoint in checkpoints}
    validations = [Validation(step=step, scores=checkpoint.state.scores) for step, checkpoint in by_step.items()]
    return [by_step[step] for step in ranking.best_first(validations, metric)]


def move_damaged_aside(run: RunDir, checkpoint_path: Path) -> Path:
    """Moves a checkpoint into the run's `damaged` folder, and returns its new path."""
    return disk.move_aside(checkpoint_path, run.damaged / checkpoint_path.name)


def move_average_aside(run: RunDir, step: int) -> str | None:
    """Renames an outdated average of checkpoints to `average-step-<step>`, so that no command takes it for the model.

    Returns a message for the user, or None if the run has no average.
    """
    if not run.average.exists():
        return None
    return f"The earlier average is now {disk.move_aside(run.average, run.outdated_average(step))}"


def prune_checkpoints(run: RunDir, state: State, settings: CheckpointSection) -> None:
    """Removes the checkpoints that are among neither the best nor the latest."""
    for step in ranking.steps_to_prune(run.checkpoint_steps(), state, settings):
        logger.debug("Pruning %s", run.checkpoint(step))
        with contextlib.suppress(FileNotFoundError):
            disk.remove_folder(run.checkpoint(step))


def retry_if_pruned(run: RunDir, work: Callable[[], T]) -> T:
    """Returns `work()`. If it fails while a live run adds or prunes checkpoints, it is called again."""
    for _ in range(_MAX_RETRIES):
        steps_before = run.checkpoint_steps()
        try:
            return work()
        except (UserError, OSError, RuntimeError) as error:
            if run.checkpoint_steps() == steps_before:
                raise
            logger.debug("Trying again, since the checkpoints of %s changed: %s", run, error)
    return work()


def find_job_file(run: RunDir) -> Path:
    """Returns the run's job file, or the copy in its newest checkpoint if the run has lost its own."""
    copies = [checkpoint_job_file(run.checkpoint(step)) for step in reversed(run.checkpoint_steps())]
    return next((path for path in (run.job_file, *copies) if path.exists()), run.job_file)


def read_checkpoint_settings(run: RunDir) -> CheckpointSection:
    """Returns the [checkpoint] section of the run's job, without importing the job's model family."""
    # The default metric, "auto", means WER or CER depending on the data's script, and training stores its choice in
    # the run's job. If the job names no metric all the same, WER is taken, since the data is not read here.
    source = JobSource(find_job_file(run)).with_defaults({"checkpoint.metric": "wer"})
    return source.section("checkpoint", CheckpointSection)
