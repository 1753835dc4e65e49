"""The one rule for every path that a command writes: nothing of the user's is replaced.

A path is free if it does not exist, is empty, or holds only what the same command wrote and nobody has changed.
The names that a run uses in its folder are never free. A command claims its paths before it starts its work.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from accel_asr.checkpoint.folder import is_run
from accel_asr.checkpoint.store import AVERAGE
from accel_asr.errors import UserError
from accel_asr.job.values import absolute
from accel_asr.run_dir.folder import RUN_FILES
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

_NAMED = 6

Untouched = Callable[[Path], Collection[Path]]  # the files at a path that its command wrote, and that are unchanged


def _nothing(path: Path) -> Collection[Path]:
    return ()


@dataclass(frozen=True)
class OutputPath:
    given: Path  # as the user spelled it
    is_folder: bool
    untouched: Untouched
    hint: str
    kind: str = ""  # of a file that its command may replace

    @property
    def path(self) -> Path:
        """A symbolic link stays, and the output lands where it points."""
        return Path(os.path.realpath(self.given))

    def check(self) -> None:
        path = self.path
        nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
        if nearest != path or self.is_folder:
            if not nearest.is_dir():
                self._refuse(f"{nearest} is not a folder")
        elif not path.is_file():
            self._refuse(f"{self.given} is not a plain file")
        written = nearest if nearest.is_dir() else nearest.parent
        if not os.access(written, os.W_OK | os.X_OK):
            self._refuse(f"You may not write to {written}")
        if path.is_file() and path.stat().st_size and path not in self.untouched(path):
            self._refuse(f"{self.given} exists, and is not overwritten")
        if path.is_dir() and (users := list(itertools.islice(_users_files(path, self.untouched(path)), _NAMED))):
            names = format_list((file.relative_to(path) for file in users[: _NAMED - 1]), _NAMED)
            more = " and more" if len(users) == _NAMED else ""
            self._refuse(f"{self.given} holds files that are new or changed, so it is not overwritten: {names}{more}")

    def _refuse(self, why: str) -> None:
        raise UserError(f"{why}. {self.hint}")

    def write(self, content: bytes) -> None:
        self.check()  # the work may have taken hours
        self.path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_file(self.path, content)
        if self.kind:
            with contextlib.suppress(OSError):  # without its receipt, the file is only kept
                receipt = _receipt(self.path, self.kind)
                receipt.parent.mkdir(parents=True, exist_ok=True)
                receipt.touch()

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        """Yields a temporary folder, which takes the output's place if the block ends well."""
        with disk.new_folder(self.path, replace=True) as folder:
            yield folder
            self.check()


def _users_files(folder: Path, untouched: Collection[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and any(path in file.parents for file in untouched):
            yield from _users_files(path, untouched)
        elif path not in untouched and not disk.is_temporary(path):
            yield path


def _receipt(file: Path, kind: str) -> Path:
    """It exists if a command wrote this very content. A single file has no room for a checksum of its own."""
    return disk.default_cache_dir() / "written" / f"{kind}-{disk.sha256(file)}"


def claim_file(path: Path, kind: str = "", hint: str = "Give another name with -o.") -> OutputPath:
    """With a `kind`, an unchanged file of that kind is replaced."""

    def untouched(file: Path) -> Collection[Path]:
        return [file] if kind and _receipt(file, kind).exists() else []

    return _claimed(OutputPath(path, False, untouched, hint, kind))


def claim_folder(
    path: Path,
    untouched: Untouched = _nothing,
    hint: str = "Give another folder with -o.",
    average_of: Path | None = None,
) -> OutputPath:
    """`average_of` is the run whose own `average` the path may be."""
    return _claimed(OutputPath(path, True, untouched, hint), average_of)


def claim_run_folder(path: Path, hint: str) -> None:
    """A new run shares its folder with the user's files, so only the names that it uses must be free."""
    _refuse_a_place_in_a_run(path, hint, None)
    if taken := [name for name in RUN_FILES if os.path.lexists(path / name)]:
        raise UserError(f"{path} already holds {format_list(taken)}, and nothing is overwritten. {hint}")


def _claimed(output: OutputPath, average_of: Path | None = None) -> OutputPath:
    _refuse_a_place_in_a_run(output.given, output.hint, average_of)
    output.check()
    return output


def _refuse_a_place_in_a_run(path: Path, hint: str, average_of: Path | None) -> None:
    for spelled in (absolute(path), Path(os.path.realpath(path))):
        for place in (spelled, *spelled.parents):
            is_taken = place.name in RUN_FILES or place.name.startswith(f"{AVERAGE}-step-")
            if is_taken and is_run(place.parent):
                is_own_average = place == spelled and place.name == AVERAGE and average_of is not None
                if not (is_own_average and place.parent.samefile(average_of or "")):
                    raise UserError(f"{place} belongs to the run {place.parent}, and is not overwritten. {hint}")
