"""What a manifest of any format holds: utterances, and faults in place of the rows that give none."""

import os
from dataclasses import dataclass, field
from enum import IntFlag
from functools import lru_cache
from pathlib import Path
from typing import Any

from accel_asr.errors import UserError

# Why a row is left out of training. Each continues a count, as in "3 with missing audio".
MISSING, UNREADABLE = "with missing audio", "with audio that cannot be read"
NO_TEXT, NO_AUDIO = "with no transcript", "with a transcript but no audio"
EMPTY_OVER_SPEECH = "with an empty transcript over speech"
CUES_SKIP_SPEECH = 'with speech outside their "cues"'
ALL_ZEROS = "with a transcript over audio that is all zeros"
UNCOVERED = "with speech that no text covers"  # it names a gap between cues, which is no row

_SPLIT_FIELDS = ("split", "subset", "set")
_USUAL_FOLDERS = ("clips", "wavs", "wav", "audio", "audios", "data")
_MOST_FOLDERS = 50


class ReadFlag(IntFlag):
    """How a row was read from its manifest. An index keeps these."""

    AUDIO_COLUMN = 1  # by `data.audio_column`
    TEXT_COLUMN = 2
    REVISED = 4  # by a rule that version 0.1.0 lacked, so a resume of that version's run names the row


@dataclass(frozen=True)
class Fault:
    file: Path | None
    line: int  # 0 where the file has no lines, or the fault is the whole file's
    message: str
    kind: str | None = None  # None if the manifest itself must be mended, as the row cannot just be left out
    row: "Utterance | None" = field(default=None, compare=False, repr=False)  # if it was understood
    speech_seconds: float = 0.0  # that no text covers

    def __str__(self) -> str:
        return f"{_place(self.file, self.line)}{self.message}"


class DataError(UserError):
    """Its one argument is a `Fault`."""

    @property
    def fault(self) -> Fault:
        return self.args[0]


@dataclass(frozen=True, slots=True)
class Utterance:
    key: str
    source: str  # as the manifest spells it
    target: str = ""
    root: Path = Path()  # where a relative source starts
    offset: float | None = None
    duration: float | None = None
    channel: int | None = None
    language: str | None = None
    speaker: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # the row's other fields, for the family
    manifest: Path | None = None
    line: int = 0
    span: tuple[int, int] | None = None  # the first byte and the size of the audio, where `source` holds many
    is_command: bool = False  # `source` is a shell command that writes the audio
    has_own_key: bool = False  # the manifest gave the key, so it must be unique there
    is_joined: bool = field(default=False, compare=False)  # a window that was just made from cues; no index keeps this
    marks: int = field(default=0, compare=False)  # of `ReadFlag`; an index keeps them in a column of their own

    @property
    def path(self) -> Path:
        return self.root / self.source

    @property
    def name(self) -> str:
        return self.source if self.span is None else self.key

    @property
    def place(self) -> str:
        """The start of a message about this utterance."""
        return f"{_place(self.manifest, self.line)}{self.name}"

    @property
    def split_marks(self) -> list[str]:
        """What its fields say of the split that it belongs to."""
        values = (one for name, one in self.extra.items() if name.strip().lower() in _SPLIT_FIELDS)
        return [str(one) for one in values if one not in (None, "")]

    def fault(self, what: str, kind: str | None = None) -> Fault:
        return Fault(self.manifest, self.line, f"{self.name} {what}", kind, self)


def _place(file: Path | None, line: int) -> str:
    return "" if file is None else f"{file}:{line}: " if line else f"{file}: "


def folders_in(parent: Path) -> list[Path]:
    """The first few that may hold audio, with those that are links. The usual names come first."""
    try:
        return _folders_in(parent, parent.stat().st_mtime_ns)
    except OSError:
        return []


@lru_cache(maxsize=16)  # every row with missing audio asks
def _folders_in(parent: Path, modified: int) -> list[Path]:
    with os.scandir(parent) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    names.sort(key=lambda name: (name not in _USUAL_FOLDERS, name))
    return [parent / name for name in names[:_MOST_FOLDERS]]


def likely_roots(manifest: Path) -> list[Path]:
    """Where relative paths may have been meant to start. Recipes write them from the folder that they ran in."""
    above = manifest.absolute().parents
    return [*above, Path.cwd(), *folders_in(above[0])]


def root_that_holds(source: str, root: Path, manifest: Path) -> Path | None:
    """For a relative path that is not under `root`: another folder that it is under."""
    # pathlib's `exists` raises on a name that is too long.
    if Path(source).is_absolute() or os.path.exists(root / source):  # noqa: PTH110
        return None
    return next((folder for folder in likely_roots(manifest) if os.path.exists(folder / source)), None)  # noqa: PTH110


def not_found(source: str, root: Path, manifest: Path | None) -> str:
    """Where a file was looked for, and what to set."""
    looked = f"does not exist (looked for {(root / source).absolute()})."
    if manifest is None or Path(source).is_absolute():
        return looked
    if folder := root_that_holds(source, root, manifest):
        return f'{looked} It is under {folder}: set data.audio_root = "{folder}".'
    return f"{looked} Relative paths start at the manifest, or at data.audio_root."
