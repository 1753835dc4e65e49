"""What a manifest of any format holds: utterances, and faults in place of the rows that give none."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel_asr.errors import UserError

# Why a row is left out of training. Each continues a count, as in "3 with missing audio".
MISSING, UNREADABLE = "with missing audio", "with audio that cannot be read"
NO_TEXT, NO_AUDIO = "with no transcript", "with a transcript but no audio"
EMPTY_OVER_SPEECH = "with an empty transcript over speech"
CUES_SKIP_SPEECH = 'with speech outside their "cues"'
UNCOVERED = "with speech that no text covers"  # it names a gap between cues, which is no row

_SPLIT_FIELDS = ("split", "subset", "set")
_USUAL_FOLDERS = ("clips", "wavs", "wav", "audio", "audios", "data")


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


def likely_roots(manifest: Path) -> list[Path]:
    """Where relative paths may have been meant to start. Recipes write them from the folder that they ran in."""
    above = manifest.absolute().parents
    return [*above, Path.cwd(), *(above[0] / name for name in _USUAL_FOLDERS)]


def not_found(source: str, root: Path, manifest: Path | None) -> str:
    """Where a file was looked for, and what to set."""
    looked = f"does not exist (looked for {(root / source).absolute()})."
    if manifest is None or Path(source).is_absolute():
        return looked
    for folder in likely_roots(manifest):
        if os.path.exists(folder / source):  # noqa: PTH110 - pathlib's raises on a name that is too long
            return f'{looked} It is under {folder}: set data.audio_root = "{folder}".'
    return f"{looked} Relative paths start at the manifest, or at data.audio_root."
