"""A run's folder: its lock, its record and its stop file. Only the main rank touches it."""

import contextlib
import json
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import filelock
import psutil
from pydantic import BaseModel, ValidationError

from accel_asr.checkpoint.folder import BASE, CHECKPOINTS, JOB_FILE, RECORD_FILE, Checkpoint
from accel_asr.checkpoint.store import AVERAGE, DAMAGED, CheckpointStore
from accel_asr.errors import UserError, reason
from accel_asr.run_dir import hypotheses
from accel_asr.run_dir.metrics import LOG_FILE, METRICS_FILE, WANDB_ID, whole_lines
from accel_asr.utils import disk
from accel_asr.utils.terminal import show_warning
from accel_asr.utils.text import format_list

if TYPE_CHECKING:  # `status` reads a run without torch
    from accel_asr.engine.ranks import Ranks

STOP_FILE = "STOP"

LOCK_FILE = ".lock"
_LOCK_SECONDS = 3  # a run that was just killed may still be going down
_SHARING_SECONDS = 10
INDEXES_FILE = "indexes.json"
# All that a run writes or removes in its folder, beside its lock.
RUN_FILES = (
    *(RECORD_FILE, JOB_FILE, METRICS_FILE, LOG_FILE, INDEXES_FILE, STOP_FILE),
    *(CHECKPOINTS, AVERAGE, BASE, DAMAGED, hypotheses.FOLDER, "tensorboard", WANDB_ID),
)

Status = Literal["running", "stopped", "failed", "finished"]


class RunRecord(BaseModel):
    """`run.json`. A run that was killed still says `running`; the lock tells whether it is."""

    status: Status = "running"
    step: int = 0  # of the newest checkpoint when the status was set
    reason: str = ""
    began_with: str  # the first job, resolved
    given: list[str]  # the keys of it that the user chose
    restarts: dict[int, list[str]] = {}  # the patterns of each `resume --exclude`, by its checkpoint's step


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.store = path, CheckpointStore(path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies. A folder made for a run that never began is removed."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        if (self.path / LOCK_FILE).is_file() and (self.path / LOCK_FILE).stat().st_size and not self.record():
            raise UserError(
                f"{self.path} already holds {LOCK_FILE}, and nothing is overwritten. Choose another output_dir."
            )
        lock = contextlib.ExitStack()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.enter_context(disk.lock(self.path / LOCK_FILE, _LOCK_SECONDS))
            if not disk.has_locks(self.path):
                (self.path / LOCK_FILE).touch()  # `status` tries to lock it, and so learns of this too
                show_warning(f"The file system of {self.path} has no locks. Do not start this run twice at once.")
        except filelock.Timeout:
            raise UserError(
                f"{self.path} is in use: another process is training there now. "
                f"To stop that one, create the file {self.path / STOP_FILE}."
            ) from None
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {self.path}: {reason(error)}.") from None
        try:
            yield
        finally:
            unused = not (self.path / RECORD_FILE).exists()
            if unused:
                (self.path / LOCK_FILE).unlink(missing_ok=True)
            lock.close()
            for folder in made if unused else []:
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def record(self) -> RunRecord | None:
        path = self.path / RECORD_FILE
        try:
            return RunRecord.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write_record(self, record: RunRecord) -> None:
        disk.write_file(self.path / RECORD_FILE, json.dumps(record.model_dump(), indent=1).encode() + b"\n")

    def set_status(self, status: Status, step: int, why: str = "") -> None:
        record = self.record()
        assert record is not None
        self.write_record(record.model_copy(update={"status": status, "step": step, "reason": why}))
        if status != "running":
            (self.path / STOP_FILE).unlink(missing_ok=True)

    def refuse_linked_logs(self) -> None:
        """They are appended to, and a run from someone else could point them at any of the user's files."""
        for path in (self.path / LOG_FILE, self.path / METRICS_FILE):
            if path.is_symlink():
                raise UserError(f"{path} is a symbolic link, and the run would write through it. Make it a plain file.")

    def tidy(self) -> None:
        """Clear what a killed start left. A stop file from before this process was meant for that start."""
        disk.remove_temporary_files(self.path)
        disk.remove_temporary_files(self.store.folder)
        disk.remove_temporary_files(self.path / hypotheses.FOLDER)
        with contextlib.suppress(FileNotFoundError):
            if (self.path / STOP_FILE).stat().st_mtime < _process_start():
                (self.path / STOP_FILE).unlink()

    def branch_from(self, checkpoint: Checkpoint) -> None:
        """Take over a checkpoint with the earlier ones and their metrics, so that ranking and averaging go on."""
        step, source = checkpoint.state.step, checkpoint.run
        if source is not None:
            lines = whole_lines(source / METRICS_FILE)[: checkpoint.state.metrics_lines]
            disk.write_file(self.path / METRICS_FILE, b"".join(lines))
        _link_folder(checkpoint.path, self.store.path(step))
        for earlier in (one for one in CheckpointStore(source).steps() if one < step) if source else ():
            with contextlib.suppress(FileNotFoundError):  # a live run may prune it meanwhile
                _link_folder(checkpoint.path.with_name(self.store.path(earlier).name), self.store.path(earlier))


def _process_start() -> float:
    """psutil counts from a boot time in whole seconds, so the clock that counts from boot corrects it."""
    started = psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):
        return started - psutil.boot_time() + time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return started


def _link_folder(source: Path, target: Path) -> None:
    """A checkpoint's files are never written to again, so two runs on one disk can share them."""
    with disk.new_folder(target) as folder:
        for file in (path for path in source.iterdir() if path.is_file()):
            try:
                (folder / file.name).hardlink_to(file)
            except OSError:
                shutil.copyfile(file, folder / file.name)


def require_shared(path: Path, ranks: "Ranks") -> None:
    """Every rank reads checkpoints from the run's folder, so a private folder of the same name will not do."""
    if ranks.world_size == 1:
        return
    with contextlib.ExitStack() as stack:

        def leave_probe() -> Path:
            probe = path / f".tmp-{uuid.uuid4().hex[:8]}-probe"
            probe.touch()
            stack.callback(probe.unlink)
            return probe

        probe, deadline = ranks.on_main(leave_probe), time.monotonic() + _SHARING_SECONDS
        while not (seen := (path / probe.name).exists()) and time.monotonic() < deadline:
            time.sleep(0.2)
        blind = [rank for rank, sees in enumerate(ranks.all_gather(seen)) if not sees]
    if blind:
        raise UserError(
            f"The run's folder {probe.parent} is not shared: rank {format_list(blind)} cannot see what rank 0 writes "
            "there. Set output_dir to a folder that all machines reach under the same path."
        )
