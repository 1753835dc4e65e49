"""The checkpoints of one run."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from accel_asr.checkpoint import ranking
from accel_asr.checkpoint.folder import CHECKPOINTS, JOB_FILE, Checkpoint
from accel_asr.checkpoint.state import STATE_FILE, DamagedError, State, Validation
from accel_asr.errors import UserError
from accel_asr.job import CheckpointSection
from accel_asr.job.source import JobSource
from accel_asr.utils import disk

AVERAGE, DAMAGED = "average", "damaged"

_NAME = re.compile(r"step-(\d{8,})")
_MOST_TRIES = 50

Warn = Callable[[str], None]
T = TypeVar("T")


class CheckpointStore:
    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run / CHECKPOINTS

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def newest_valid(self, after: int = -1) -> tuple[Checkpoint | None, dict[Path, str]]:
        """The newest checkpoint that can be resumed, and what is wrong with each newer one."""
        damaged: dict[Path, str] = {}
        for path in (self.path(step) for step in reversed(self.steps()) if step > after):
            try:
                return Checkpoint.open(path).verify(optimizer=True), damaged
            except DamagedError as error:
                damaged[path] = str(error)
        return None, damaged

    def set_aside(self, path: Path) -> Path:
        return disk.move_aside(path, self.run / DAMAGED / path.name)

    def move_average_aside(self, step: int) -> str | None:
        """Move an outdated average out of the way, so that the run no longer stands for it. Returns what to say."""
        if not (self.run / AVERAGE).exists():
            return None
        return (
            f"The earlier average is now {disk.move_aside(self.run / AVERAGE, self.run / f'{AVERAGE}-step-{step:08}')}"
        )

    def prune(self, state: State, settings: CheckpointSection) -> None:
        for step in ranking.steps_to_prune(self.steps(), state, settings):
            with contextlib.suppress(FileNotFoundError):
                disk.remove_folder(self.path(step))

    def retry_if_pruned(self, work: Callable[[], T]) -> T:
        """A live run may prune a checkpoint that the work has chosen. The work then starts again."""
        for _ in range(_MOST_TRIES):
            before = self.steps()
            try:
                return work()
            except (UserError, OSError, RuntimeError):
                if self.steps() == before:
                    raise
        return work()

    def comparable(self, warn: Warn) -> list[Checkpoint]:
        """The checkpoints since the ranking last started afresh, newest first. Only their states are checked."""
        found = []
        for step in reversed(self.steps()):
            with _passing_over_damage(self.path(step), warn):
                found.append(Checkpoint.open(self.path(step)))
        return found[:1] + [one for one in found[1:] if one.state.step > found[0].state.ranked_after]


@contextlib.contextmanager
def _passing_over_damage(path: Path, warn: Warn) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        if not path.exists():
            raise  # a live run has pruned it, so there are newer ones to choose from
        warn(f"{error} That checkpoint is passed over.")


def verified(checkpoints: list[Checkpoint], warn: Warn) -> Iterator[Checkpoint]:
    for checkpoint in checkpoints:
        with _passing_over_damage(checkpoint.path, warn):
            yield checkpoint.verify()


def ranked(checkpoints: list[Checkpoint], metric: str) -> list[Checkpoint]:
    by_step = {checkpoint.state.step: checkpoint for checkpoint in checkpoints}
    validations = (Validation(step=step, scores=one.state.scores) for step, one in by_step.items())
    return [by_step[step] for step in ranking.best_first(validations, metric)]


def checkpoint_settings(run: Path) -> CheckpointSection:
    """The run's [checkpoint] section, read without importing its family."""
    paths = [
        run / JOB_FILE,
        *(CheckpointStore(run).path(step) / JOB_FILE for step in reversed(CheckpointStore(run).steps())),
    ]
    source = JobSource(next((path for path in paths if path.exists()), paths[0]))
    source.table["checkpoint"].setdefault("metric", "wer")  # "auto" needs the data
    return source.section("checkpoint", CheckpointSection)


def is_checkpoint(path: Path) -> bool:
    """Even one that has lost its state."""
    return (path / STATE_FILE).exists() or (path.is_dir() and _NAME.fullmatch(path.name) is not None)
