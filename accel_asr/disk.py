"""Reading users' text, and writing so that a kill at any instant leaves the old one or the new one, never a part."""

import hashlib
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accel_asr.errors import UserError, reason

_TEMPORARY = ".tmp-"
_DEBRIS = f"{_TEMPORARY}{'[0-9a-f]' * 8}-*"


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


def usual_cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "accel-asr"
    return Path(os.environ.get("ACCEL_ASR_CACHE") or default).expanduser().absolute()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
        for written in [*temporary.iterdir(), temporary]:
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


def is_debris(path: Path) -> bool:
    """Whether a writer that was killed has left it."""
    return path.match(_DEBRIS)


def clear_debris(folder: Path) -> None:
    """Only the holder of the run's lock may."""
    for path in folder.glob(_DEBRIS):
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
