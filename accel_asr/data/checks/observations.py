"""The observations of `accel-asr check`: things that are probably mistakes, but do not stop a row from being used.

A row is one utterance of a manifest.
"""

from dataclasses import dataclass, field
from pathlib import Path

from accel_asr.data.utterance import Utterance

MAX_EXAMPLES = 5  # for each observation


@dataclass(frozen=True)
class Example:
    """One place at which something was observed."""

    file: str  # a manifest, or an audio file
    line: int  # 0 if the file has no lines
    detail: str = ""

    @classmethod
    def of(cls, utterance: Utterance, detail: str) -> "Example":
        """Returns an example at the utterance's line. If it has none, the detail starts with the name of its audio."""
        if not utterance.line:
            detail = f"{utterance.name}: {detail}"
        return cls(str(utterance.manifest or Path()), utterance.line, detail)


@dataclass
class Tally:
    """How many rows or files one observation applies to, with the first few as examples."""

    count: int = 0
    first: list[Example] = field(default_factory=list)  # the first MAX_EXAMPLES of them

    def add(self, utterance: Utterance, detail: str) -> None:
        self.count += 1
        if len(self.first) < MAX_EXAMPLES:
            self.first.append(Example.of(utterance, detail))

    def merge(self, later: "Tally") -> None:
        """Adds the tally of rows that come after those counted so far."""
        self.count += later.count
        self.first = [*self.first, *later.first][:MAX_EXAMPLES]


@dataclass
class Observations:
    """A tally for each type of observation. All count rows, except that `unnamed_audio` counts files."""

    garbled_text: Tally = field(default_factory=Tally)  # UTF-8 that was read in another encoding
    rare_characters: Tally = field(default_factory=Tally)  # characters that are probably there by mistake
    digits: Tally = field(default_factory=Tally)  # numbers that are not spelled out
    bracketed_notes: Tally = field(default_factory=Tally)  # such as "[laughs]"
    short_transcripts: Tally = field(default_factory=Tally)  # far too little text for the length of the audio
    copied_audio: Tally = field(default_factory=Tally)  # the same samples as an earlier row, from another place
    unnamed_audio: Tally = field(default_factory=Tally)  # audio files that no row refers to
    by_character: dict[str, Tally] = field(default_factory=dict)  # for each rare character, the rows that have it
