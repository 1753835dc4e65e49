"""File operations that are safe against a kill, and that tolerate the limits of network file systems.

Files and folders are written under a temporary name, flushed, and then renamed. So a kill at any instant leaves the old
version or the new one, and never a half-written one. The module also has file locks, and reads users' text files.
"""

import errno
import fcntl
import hashlib
import logging
import math
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import filelock

from accel_asr.errors import UserError, reason

logger = logging.getLogger(__name__)

# A temporary name looks like ".tmp-1a2b3c4d-state.json".
_TEMPORARY_PREFIX = ".tmp-"
_TEMPORARY_ID_DIGITS = 8
_TEMPORARY_GLOB = f"{_TEMPORARY_PREFIX}{'[0-9a-f]' * _TEMPORARY_ID_DIGITS}-*"

# How a file system says that it lacks an operation. SMB and FUSE mounts often lack modes, times, locks and syncing.
_NOT_IMPLEMENTED_ERRNOS = {errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS, errno.ENOLCK}
# Some such mounts answer "not permitted" instead.
_UNSUPPORTED_ERRNOS = {*_NOT_IMPLEMENTED_ERRNOS, errno.EPERM, errno.EACCES}

_READ_AND_WRITE_BITS = 0o666


def read_text(path: Path, description: str = "file", max_bytes: float = math.inf) -> str:
    """Returns the text of a user's UTF-8 file, without any byte order mark.

    Raises `UserError` if the file is unreadable, too large or not UTF-8. `description` is the noun for the file in
    that message, such as "job".
    """
    try:
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path}: this is over {max_bytes:,} bytes, so it cannot be a {description} file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: cannot read the {description}: {reason(error)}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None


def sha256(path: Path) -> str:
    """Returns the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def default_cache_dir() -> Path:
    """Returns the folder that $ACCEL_ASR_CACHE names, or else "accel-asr" in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "accel-asr"
    return Path(os.environ.get("ACCEL_ASR_CACHE") or default).expanduser().absolute()


@contextmanager
def if_supported() -> Iterator[None]:
    """Ignores the error of a chmod, utime or flock that the file system lacks. Failures like EIO are still raised."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        logger.debug("Skipped an operation that the file system does not support: %s", error)


def fsync(descriptor: int) -> None:
    """Flushes an open file or folder to the disk, unless the file system lacks that operation."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        # A network mount may send a file's content only at this point, so a permission error can mean that the content
        # was never written. Such an error is therefore ignored only for a folder.
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        harmless_errnos = _UNSUPPORTED_ERRNOS if is_folder else _NOT_IMPLEMENTED_ERRNOS
        if error.errno not in harmless_errnos:
            raise


def sync(path: Path) -> None:
    """Flushes a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fsync(descriptor)
    finally:
        os.close(descriptor)


def share_like_its_folder(path: Path) -> None:
    """Gives a file the read and write permissions of its folder.

    safetensors ignores the umask and writes files that only their owner can read, which would lock out a team.
    """
    mode = path.parent.stat().st_mode & _READ_AND_WRITE_BITS
    with if_supported():
        path.chmod(mode)


def has_locks(folder: Path) -> bool:
    """Returns whether the folder's file system can lock files, by trying to lock a temporary one."""
    probe = _make_temporary_path(folder / "lock")
    try:
        with probe.open("wb") as file, if_supported():
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False  # `if_supported` has swallowed the error
    finally:
        probe.unlink(missing_ok=True)


def lock(path: Path, timeout: float = -1) -> AbstractContextManager[object]:
    """Returns a lock between processes on the file `path`. A negative `timeout` waits for ever.

    Where the file system has no locks, it returns a context manager that does nothing. The filelock library would fall
    back to a marker file there. A killed process would leave that marker behind, and its run could not be resumed.
    """
    return filelock.FileLock(path, timeout) if has_locks(path.parent) else nullcontext()


def write_file(path: Path, content: bytes) -> None:
    """Creates or replaces a file atomically, and flushes it to the disk."""
    temporary = _make_temporary_path(path)
    try:
        temporary.write_bytes(content)
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, replace: bool = False) -> Iterator[Path]:
    """Yields a temporary folder to fill. It becomes `path` when the block ends, or is deleted if the block raises.

    With `replace`, whatever `path` held before is deleted just before the rename. If `path` is a folder that cannot be
    renamed over, such as a mount point, the new files are moved into it one by one instead, which is not atomic.
    """
    fills_in_place = _must_stay_in_place(path)
    # The temporary folder lies inside `path` if that is filled in place, and otherwise beside it.
    temporary = _make_temporary_path(path / "new" if fills_in_place else path)
    try:
        temporary.mkdir(parents=True)
        yield temporary
        for written in [*temporary.rglob("*"), temporary]:
            sync(written)
        if fills_in_place:
            _move_entries_to_parent(temporary, replace)
        else:
            if replace and path.exists():
                remove_folder(path)
            temporary.rename(path)
        sync(temporary.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _must_stay_in_place(folder: Path) -> bool:
    """Returns whether this is an existing folder that cannot be replaced by renaming another folder to its name.

    A mount point cannot be renamed, and nor can a folder whose parent is read-only. Replacing the current directory
    would leave the user's shell in the deleted one.
    """
    if not folder.is_dir():
        return False
    return os.path.ismount(folder) or folder.samefile(os.curdir) or not os.access(folder.parent, os.W_OK)


def _move_entries_to_parent(folder: Path, replace: bool) -> None:
    """Moves everything in `folder` up one level. With `replace`, the parent's other entries are deleted first."""
    if replace:
        for old_entry in set(folder.parent.iterdir()) - {folder}:
            _remove_file_or_folder(old_entry)
    for entry in list(folder.iterdir()):
        entry.rename(folder.parent / entry.name)


def remove_folder(path: Path) -> None:
    """Deletes a folder. It is renamed first, so that a kill cannot leave half a folder under the real name."""
    temporary = path.rename(_make_temporary_path(path))
    shutil.rmtree(temporary, ignore_errors=True)


def move_aside(path: Path, target: Path) -> Path:
    """Renames `path` to `target`, and returns the new path. If that name is taken, it adds "-2", "-3" and so on."""
    target.parent.mkdir(exist_ok=True)
    destination = target
    number = 1
    while destination.exists():
        number += 1
        destination = target.with_name(f"{target.name}-{number}")
    return path.rename(destination)


def is_temporary(path: Path) -> bool:
    """Returns whether `path` has one of this module's temporary names, as a writer that was killed leaves behind."""
    return path.match(_TEMPORARY_GLOB)


def remove_temporary_files(folder: Path) -> None:
    """Deletes the temporary files and folders that killed writers have left in `folder`.

    Call it only while holding the folder's lock, since it would also delete those of a writer that is still at work.
    """
    for path in folder.glob(_TEMPORARY_GLOB):
        logger.debug("Removing %s, which an interrupted write left behind.", path)
        _remove_file_or_folder(path)


def _make_temporary_path(path: Path) -> Path:
    """Returns a new temporary name beside `path`. It creates nothing."""
    unique_id = uuid.uuid4().hex[:_TEMPORARY_ID_DIGITS]
    return path.with_name(f"{_TEMPORARY_PREFIX}{unique_id}-{path.name}")


def _remove_file_or_folder(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
