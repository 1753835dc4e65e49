"""The lock that keeps two processes from training in one folder, and that shows whether a run is live."""

import contextlib
import fcntl
import logging
from collections.abc import Iterator

import filelock

from accel_asr.errors import UserError, reason
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.status import read_record
from accel_asr.utils import disk
from accel_asr.utils.terminal import show_warning

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 3  # a run that was just killed may still be shutting down


@contextlib.contextmanager
def hold_lock(run: RunDir) -> Iterator[None]:
    """Creates the run's folder and locks it. The operating system releases the lock if the process dies.

    If the block ends before the run has written its record (run.json), the lock file and any folders that were
    created here are removed again.
    """
    new_folders = [folder for folder in (run.path, *run.path.parents) if not folder.exists()]
    _refuse_foreign_lock_file(run)
    lock = _acquire(run)
    try:
        yield
    finally:
        never_began = not run.record_file.exists()
        if never_began:
            run.lock_file.unlink(missing_ok=True)
        lock.close()
        if never_began:
            for folder in new_folders:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def _refuse_foreign_lock_file(run: RunDir) -> None:
    """Raises if a file of the user's has the lock file's name, since locking would erase its content.

    A run's own lock file is always empty. So one with content, in a folder with no run record, must be the user's.
    """
    if run.lock_file.is_file() and run.lock_file.stat().st_size and not read_record(run):
        raise UserError(
            f"{run} already holds {run.lock_file.name}, and nothing is overwritten. Choose another output_dir."
        )


def _acquire(run: RunDir) -> contextlib.ExitStack:
    """Takes the lock, and returns a stack that releases it when closed."""
    lock = contextlib.ExitStack()
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        lock.enter_context(disk.lock(run.lock_file, _TIMEOUT_SECONDS))
        if not disk.has_locks(run.path):
            # Without this file, `is_live` would answer False. With it, locking fails there, and the record decides.
            run.lock_file.touch()
            show_warning(f"The file system of {run} has no locks. Do not start this run twice at once.")
    except filelock.Timeout:
        raise UserError(
            f"{run} is in use: another process is training there now. "
            f"To stop that one, create the file {run.stop_file}."
        ) from None
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {run}: {reason(error)}.") from None
    return lock


def is_live(run: RunDir) -> bool:
    """Returns whether a process is training in the folder now. This neither waits nor writes."""
    try:
        # A shared lock is refused only while training holds its exclusive one. Closing the file releases it again.
        with run.lock_file.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError as error:
        logger.debug("Cannot test %s (%s), so the run's record decides whether it is live", run.lock_file, error)
        record = read_record(run)
        return record is not None and record.status == "running"
    return False
