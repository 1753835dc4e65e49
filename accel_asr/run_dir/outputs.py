"""Guards every path that a command writes, so that no file of the user's is ever replaced.

A command "claims" each output path before it starts its work, and the claim raises unless the path is free. A path
is free if it does not exist, is empty, or holds only what the same command wrote and nobody has changed since.
The names that a run uses in its folder are never free.
"""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from accel_asr.errors import UserError
from accel_asr.job.values import absolute
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

_MAX_LISTED_FILES = 5

# Takes an output path, and returns the files there that the same command wrote and that are unchanged.
FindReplaceable = Callable[[Path], Collection[Path]]


def _no_files(path: Path) -> Collection[Path]:
    return ()


@dataclass(frozen=True)
class OutputPath:
    """A file or folder that a command may write. `claim_file` and `claim_folder` return one."""

    user_path: Path  # as the user spelled it, for messages
    is_folder: bool
    find_replaceable: FindReplaceable
    hint: str  # the last sentence of an error: how to choose another path
    file_type: str = ""  # such as "hypotheses". If it is set, a later output of this type may replace the file.

    @property
    def path(self) -> Path:
        """The path that is written. If the user gave a symbolic link, this is its target, so the link survives."""
        return Path(os.path.realpath(self.user_path))

    def check(self) -> None:
        """Raises unless the path is writable and free."""
        self._check_writable()
        path = self.path
        if path.is_file() and path.stat().st_size and path not in self.find_replaceable(path):
            raise self._error(f"{self.user_path} exists, and is not overwritten")
        if path.is_dir():
            self._check_folder_content()

    def _check_writable(self) -> None:
        path = self.path
        # This is the path itself if it exists, and otherwise its nearest ancestor that does.
        existing = next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))
        replaces_a_file = existing == path and not self.is_folder
        if replaces_a_file and not path.is_file():
            raise self._error(f"{self.user_path} is not a plain file")
        if not replaces_a_file and not existing.is_dir():
            raise self._error(f"{existing} is not a folder")
        folder = existing if existing.is_dir() else existing.parent
        if not os.access(folder, os.W_OK | os.X_OK):
            raise self._error(f"You may not write to {folder}")

    def _check_folder_content(self) -> None:
        folder = self.path
        all_user_files = _find_user_files(folder, self.find_replaceable(folder))
        # One more file is taken than is listed, to learn whether the message needs "and more".
        user_files = list(itertools.islice(all_user_files, _MAX_LISTED_FILES + 1))
        if not user_files:
            return
        names = format_list((file.relative_to(folder) for file in user_files[:_MAX_LISTED_FILES]), _MAX_LISTED_FILES)
        if len(user_files) > _MAX_LISTED_FILES:
            names += " and more"
        raise self._error(f"{self.user_path} holds files that are new or changed, so it is not overwritten: {names}")

    def _error(self, problem: str) -> UserError:
        return UserError(f"{problem}. {self.hint}")

    def write(self, content: bytes) -> None:
        """Writes the output file atomically."""
        self.check()  # hours may have passed since the claim
        self.path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_file(self.path, content)
        if self.file_type:
            _write_receipt(self.path, self.file_type)

    @contextlib.contextmanager
    def write_folder(self) -> Iterator[Path]:
        """Yields a temporary folder to fill, which replaces the output folder unless the block raises."""
        with disk.new_folder(self.path, replace=True) as folder:
            yield folder
            self.check()  # the user may have put files there since the claim
            if self.file_type:
                for file in _list_files(folder):
                    _write_receipt(file, self.file_type)


def _list_files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _find_user_files(folder: Path, replaceable: Collection[Path]) -> Iterator[Path]:
    """Yields what must not be replaced in the folder. A subfolder with no replaceable file is yielded as a whole."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and any(path in file.parents for file in replaceable):
            yield from _find_user_files(path, replaceable)
        elif path not in replaceable and not disk.is_temporary(path):
            yield path


def _receipt_path(file: Path, file_type: str) -> Path:
    """Returns the path of the file's receipt: an empty file in the cache, which shows that we wrote this content.

    The receipt's name holds the file's checksum, so a file that was changed since has no receipt. An export or an
    average needs none, since its folder holds the checksums of its files.
    """
    return disk.default_cache_dir() / "written" / f"{file_type}-{disk.sha256(file)}"


def _write_receipt(file: Path, file_type: str) -> None:
    try:
        receipt = _receipt_path(file, file_type)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
    except OSError as error:
        logger.debug("Cannot write a receipt for %s, so no later command will replace it: %s", file, error)


def claim_file(path: Path, file_type: str = "", hint: str = "Give another name with -o.") -> OutputPath:
    """Claims an output file. With a `file_type`, an unchanged file that was written as that type counts as free."""

    def find_replaceable(file: Path) -> Collection[Path]:
        return [file] if file_type and _receipt_path(file, file_type).exists() else []

    _refuse_path_in_run(path, hint)
    output = OutputPath(path, is_folder=False, find_replaceable=find_replaceable, hint=hint, file_type=file_type)
    output.check()
    return output


def claim_folder(
    path: Path,
    find_replaceable: FindReplaceable = _no_files,
    hint: str = "Give another folder with -o.",
    average_of: RunDir | None = None,
) -> OutputPath:
    """Claims an output folder. If `average_of` is given, the path may be that run's own `average` folder."""
    _refuse_path_in_run(path, hint, average_of)
    output = OutputPath(path, is_folder=True, find_replaceable=find_replaceable, hint=hint)
    output.check()
    return output


def claim_folder_of_type(path: Path, file_type: str, hint: str = "Give another name with -o.") -> OutputPath:
    """Claims an output folder, in which the unchanged files that were written as that type count as free."""

    def find_replaceable(folder: Path) -> Collection[Path]:
        # The search stops at the first file of the user's, since the folder may be a whole corpus.
        files = (file for file in folder.rglob("*") if file.is_file())
        return set(itertools.takewhile(lambda file: _receipt_path(file, file_type).exists(), files))

    _refuse_path_in_run(path, hint)
    output = OutputPath(path, is_folder=True, find_replaceable=find_replaceable, hint=hint, file_type=file_type)
    output.check()
    return output


def refuse_inputs(output: OutputPath, inputs: Iterable[Path]) -> None:
    """Raises if the output is or holds one of the command's inputs. A claim takes an earlier output for a free path."""
    for path in inputs:
        if path.resolve().is_relative_to(output.path):
            raise UserError(f"{path} is one of the inputs, and is not overwritten. {output.hint}")


def claim_run_folder(run: RunDir, hint: str) -> None:
    """Claims the folder of a new run. It may hold the user's files, so only the names that a run uses must be free."""
    _refuse_path_in_run(run.path, hint)
    if taken := run.taken_names():
        raise UserError(f"{run} already holds {format_list(taken)}, and nothing is overwritten. {hint}")


def _refuse_path_in_run(path: Path, hint: str, average_of: RunDir | None = None) -> None:
    """Raises if the path, as spelled or with its links resolved, is or lies inside something that a run uses."""
    for target in (absolute(path), Path(os.path.realpath(path))):
        for entry in (target, *target.parents):
            # Any ancestor may be a run's file or folder, as `run/checkpoints` is for `run/checkpoints/x/out`.
            run = RunDir(entry.parent)
            if not (run.uses_name(entry.name) and run.is_run()):
                continue
            if average_of is not None and target == run.average and run.path.samefile(average_of.path):
                continue  # a run's own average may be written again
            raise UserError(f"{entry} belongs to the run {run}, and is not overwritten. {hint}")
