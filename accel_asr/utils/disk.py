"""Reading users' text, and writing so that a kill at any instant leaves the old one or the new one, never a part."""

import errno
import fcntl
import hashlib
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

_TEMPORARY = ".tmp-"
_DEBRIS = f"{_TEMPORARY}{'[0-9a-f]' * 8}-*"
# How a file system says that it lacks an operation. SMB and FUSE mounts often lack modes, times, locks and syncing.
_NOT_IMPLEMENTED = {errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS, errno.ENOLCK}
_UNSUPPORTED = {*_NOT_IMPLEMENTED, errno.EPERM, errno.EACCES}


def read_text(path: Path, what: str = "file", most_bytes: float = math.inf) -> str:
    try:
        if path.stat().st_size > most_bytes:
            raise UserError(f"{path}: this is over {most_bytes:,} bytes, so it cannot be a {what} file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: cannot read the {what}: {reason(error)}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def default_cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "accel-asr"
    return Path(os.environ.get("ACCEL_ASR_CACHE") or default).expanduser().absolute()


@contextmanager
def if_supported() -> Iterator[None]:
    """Skips a chmod, utime or flock that the file system lacks. A failure such as EIO or ENOSPC is still raised."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def fsync(descriptor: int) -> None:
    """`os.fsync`, where the file system has it."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        # A network mount may send a file's content only now. If that is not permitted, the content is lost.
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        if error.errno not in (_UNSUPPORTED if is_folder else _NOT_IMPLEMENTED):
            raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fsync(descriptor)
    finally:
        os.close(descriptor)


def share_like_its_folder(path: Path) -> None:
    """safetensors ignores the umask and writes private files, which would lock out a team."""
    mode = path.parent.stat().st_mode & 0o666
    with if_supported():
        path.chmod(mode)


def has_locks(folder: Path) -> bool:
    """Whether the folder's file system can lock files."""
    probe = _temporary(folder / "lock")
    try:
        with probe.open("wb") as file, if_supported():
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False
    finally:
        probe.unlink(missing_ok=True)


def lock(path: Path, timeout: float = -1) -> AbstractContextManager[object]:
    """A lock between processes, or none where the file system has none.

    filelock's own substitute is a marker file, which would outlive a killed process and block its resume.
    """
    return filelock.FileLock(path, timeout) if has_locks(path.parent) else nullcontext()


def _temporary(path: Path) -> Path:
    return path.with_name(f"{_TEMPORARY}{uuid.uuid4().hex[:8]}-{path.name}")


def write_file(path: Path, content: bytes) -> None:
    temporary = _temporary(path)
    try:
        temporary.write_bytes(content)
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, replace: bool = False) -> Iterator[Path]:
    """A temporary folder that becomes `path` if the block ends well, and vanishes otherwise."""
    stays = _cannot_be_replaced(path)
    temporary = _temporary(path / "new" if stays else path)
    try:
        temporary.mkdir(parents=True)
        yield temporary
        for written in [*temporary.rglob("*"), temporary]:
            sync(written)
        if stays:
            for old in set(path.iterdir()) - {temporary} if replace else ():
                _remove(old)
            for written in list(temporary.iterdir()):
                written.rename(path / written.name)
        else:
            if replace and path.exists():
                remove_folder(path)
            temporary.rename(path)
        sync(temporary.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _cannot_be_replaced(folder: Path) -> bool:
    """A mounted volume cannot be renamed, and a shell that stands in a folder would be left in the old one."""
    if not folder.is_dir():
        return False
    return os.path.ismount(folder) or folder.samefile(os.curdir) or not os.access(folder.parent, os.W_OK)


def remove_folder(path: Path) -> None:
    """Renamed first, so that half a folder is never taken for a whole one."""
    shutil.rmtree(path.rename(_temporary(path)), ignore_errors=True)


def move_aside(path: Path, target: Path) -> Path:
    """Rename to `target`, or to a numbered name beside it if that is taken."""
    target.parent.mkdir(exist_ok=True)
    free, number = target, 1
    while free.exists():
        free = target.with_name(f"{target.name}-{(number := number + 1)}")
    return path.rename(free)


def is_temporary(path: Path) -> bool:
    """Whether a writer that was killed has left it."""
    return path.match(_DEBRIS)


def remove_temporary_files(folder: Path) -> None:
    """Only the holder of the run's lock may."""
    for path in folder.glob(_DEBRIS):
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
