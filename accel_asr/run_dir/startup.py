"""Checks and cleans a run's folder each time that training is launched in it."""

import contextlib
import time
import uuid
from pathlib import Path

import psutil

from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

_MAX_WAIT_SECONDS = 10  # for a network file system to show a new file on the other machines
_POLL_SECONDS = 0.2


def refuse_linked_logs(run: RunDir) -> None:
    """Raises if the log or the metrics file is a symbolic link.

    Training appends to both, and a run from someone else could point them at any of the user's files.
    """
    for path in (run.log_file, run.metrics_file):
        if path.is_symlink():
            raise UserError(f"{path} is a symbolic link, and the run would write through it. Make it a plain file.")


def remove_leftovers(run: RunDir) -> None:
    """Removes what a killed process left: half-written files, and a stop file that is older than this process.

    A user creates the stop file to make the run save and stop. A newer one is meant for this launch, so it stays.
    """
    for folder in (run.path, run.checkpoints, run.hypotheses):
        disk.remove_temporary_files(folder)
    with contextlib.suppress(FileNotFoundError):
        if run.stop_file.stat().st_mtime < _process_start_time():
            run.stop_file.unlink()


def _process_start_time() -> float:
    """Returns when this process started, in seconds since the epoch."""
    start_time = psutil.Process().create_time()
    if not hasattr(time, "CLOCK_BOOTTIME"):  # as on macOS
        return start_time
    # On Linux, psutil adds the process's start to a boot time that is rounded to whole seconds. That is too coarse to
    # compare with a file's time, so the rounded boot time is replaced with the exact one.
    exact_boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return start_time - psutil.boot_time() + exact_boot_time


def require_shared(run: RunDir, ranks: Ranks) -> None:
    """Raises unless every rank sees the files that the main rank writes in the run's folder. All ranks call this.

    Every rank reads checkpoints from that folder, so a private folder with the same path on each machine will not do.
    """
    if ranks.world_size == 1:
        return
    with contextlib.ExitStack() as cleanup:

        def create_probe() -> Path:
            # Named like a temporary file, so that `remove_leftovers` removes it after a kill.
            probe = run.path / f".tmp-{uuid.uuid4().hex[:8]}-probe"
            probe.touch()
            cleanup.callback(probe.unlink)
            return probe

        # Rank 0 creates the file, and every rank looks for it in its own view of the run folder. No rank leaves
        # `all_gather` before all have looked, so the file is not removed too early.
        probe = ranks.on_main(create_probe)
        is_visible_by_rank = ranks.all_gather(_wait_for_file(run.path / probe.name))
    unshared_ranks = [rank for rank, is_visible in enumerate(is_visible_by_rank) if not is_visible]
    if unshared_ranks:
        raise UserError(
            f"The run's folder {probe.parent} is not shared: rank {format_list(unshared_ranks)} cannot see what "
            "rank 0 writes there. Set output_dir to a folder that all machines reach under the same path."
        )


def _wait_for_file(path: Path) -> bool:
    """Returns whether the file appears in time."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while not path.exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
