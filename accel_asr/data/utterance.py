"""The two things that reading a manifest gives: an `Utterance` for each usable row, and a `Fault` for each bad one.

Two terms recur below. A cue is one timed line of a long recording's transcript, such as a subtitle. An index is the
cache on disk of a manifest's parsed rows.
"""

from dataclasses import dataclass, field
from enum import IntFlag
from pathlib import Path
from typing import Any

from accel_asr.data.file_search import find_other_root
from accel_asr.errors import UserError

# Values of `Fault.kind`: why a row is left out of training. Each is printed after a count: "3 with missing audio".
MISSING = "with missing audio"
UNREADABLE = "with audio that cannot be read"
NO_TEXT = "with no transcript"
NO_AUDIO = "with a transcript but no audio"
EMPTY_OVER_SPEECH = "with an empty transcript over speech"
CUES_SKIP_SPEECH = 'with speech outside their "cues"'
ALL_ZEROS = "with a transcript over audio that is all zeros"
UNCOVERED = "with speech that no text covers"  # This one counts gaps between subtitle cues, not rows.

LABEL_HINT = "If the audio has no transcripts, `accel-asr label MODEL AUDIO -o labelled.jsonl` writes them."

_SPLIT_FIELDS = ("split", "subset", "set")  # The fields in which a row may name its split: train, valid or test.


class ReadFlag(IntFlag):
    """Records which rules were used to read a row from its manifest. `Utterance.marks` holds these bits.

    They do not change how the row is trained on. They serve only for messages to the user.
    """

    AUDIO_COLUMN = 1  # `data.audio_column` chose the row's audio.
    TEXT_COLUMN = 2  # `data.text_column` chose the row's transcript.
    # Version 0.1.0 read this row differently. When a run of that version is resumed, the user is told of such rows.
    REVISED = 4


@dataclass(frozen=True)
class Fault:
    """A problem with one row of a manifest, or with a whole file. `str(fault)` is the message with its place."""

    file: Path | None
    line: int  # Counted from 1. It is 0 if the file has no lines, or if the fault concerns the whole file.
    message: str
    # Why the row is left out, such as `MISSING`. None means that leaving it out is not safe: the user must fix it.
    kind: str | None = None
    row: "Utterance | None" = field(default=None, compare=False, repr=False)  # The row, if it could be parsed.
    speech_seconds: float = 0.0  # For `UNCOVERED`: how much speech has no text.

    def __str__(self) -> str:
        return f"{_format_place(self.file, self.line)}{self.message}"


class DataError(UserError):
    """A `Fault` that is raised: `raise DataError(fault)`."""

    @property
    def fault(self) -> Fault:
        return self.args[0]


@dataclass(frozen=True, slots=True)
class Utterance:
    """One row of a manifest: a transcript, and where to find its audio. It holds no samples.

    This class is public. A model family (the code for one kind of model, such as Whisper) gets utterances in its
    `collate`, beside their waveforms.

    Attributes:
        key: The utterance's id. If the manifest gives none, it is made from `source` and `offset`.
        source: The audio file's path, as the manifest spells it. `path` is the one to open.
        target: The transcript, with each run of whitespace made one space. It is empty for audio with no speech.
        root: The folder in which a relative `source` starts.
        offset: Where the utterance starts in the recording, in seconds. None means the whole recording.
        duration: The length in seconds that the manifest states, if any. It cuts the audio only with an `offset`.
        channel: The channel to read, counted from 0. None mixes all channels.
        language: The language as the manifest spells it, if it gives one.
        speaker: The speaker's id, if the manifest gives one.
        extra: The row's other fields, by name. A family reads its own fields from here.
        manifest: The file that the row came from.
        line: The row's line in `manifest`, counted from 1. It is 0 for a format that has no lines.
        span: The first byte and the size of the audio, if `source` is a file of many clips, such as a tar shard.
        is_command: Whether `source` is a shell command that writes the audio, as in Kaldi's wav.scp.
        has_own_key: Whether the manifest gave the key. Such a key must be unique in that manifest.
        is_joined: Whether the utterance was made by joining cues. Indexing then need not search it for speech without
            text, since the reader has done so. It is False once the row is loaded from an index.
        marks: The `ReadFlag` bits of the row. An index keeps them in a separate array, and not with the row.
    """

    key: str
    source: str
    target: str = ""
    root: Path = Path()
    offset: float | None = None
    duration: float | None = None
    channel: int | None = None
    language: str | None = None
    speaker: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    manifest: Path | None = None
    line: int = 0
    span: tuple[int, int] | None = None
    is_command: bool = False
    has_own_key: bool = False
    is_joined: bool = field(default=False, compare=False)
    marks: int = field(default=0, compare=False)

    @property
    def path(self) -> Path:
        """The path of the file that holds the audio."""
        return self.root / self.source

    @property
    def name(self) -> str:
        """What messages call the utterance: its audio file, or its key if that file holds many clips."""
        return self.source if self.span is None else self.key

    @property
    def place(self) -> str:
        """The start of a message about the utterance, such as "train.jsonl:12: clips/a.wav"."""
        return f"{_format_place(self.manifest, self.line)}{self.name}"

    @property
    def split_marks(self) -> list[str]:
        """The values of the row's "split", "subset" and "set" fields, such as ["dev"]. Empty ones are skipped.

        They have nothing to do with the attribute `marks`.
        """
        values = (value for name, value in self.extra.items() if name.strip().lower() in _SPLIT_FIELDS)
        return [str(value) for value in values if value not in (None, "")]

    def fault(self, problem: str, kind: str | None = None) -> Fault:
        """Returns a fault of this row. `problem` continues a sentence that starts with the utterance's name."""
        return Fault(self.manifest, self.line, f"{self.name} {problem}", kind, self)


def _format_place(file: Path | None, line: int) -> str:
    """Returns "file:line: ", without the parts that are not known."""
    if file is None:
        return ""
    if line:
        return f"{file}:{line}: "
    return f"{file}: "


def format_not_found(source: str, root: Path, manifest: Path | None) -> str:
    """Returns the text that follows a missing file's name in a message. It searches nearby folders for the file."""
    cause = f"does not exist (looked for {(root / source).absolute()})."
    if manifest is None or Path(source).is_absolute():
        return cause
    other_root = find_other_root(source, root, manifest)
    if other_root is not None:
        return f'{cause} It is under {other_root}: set data.audio_root = "{other_root}".'
    return f"{cause} Relative paths start at the manifest, or at data.audio_root."
