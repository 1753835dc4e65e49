"""What `check` remarks on without calling it a problem."""

from dataclasses import dataclass, field
from pathlib import Path

from accel_asr.data.utterance import Utterance

MOST_EXAMPLES = 5


@dataclass(frozen=True)
class Example:
    file: str
    line: int  # 0 where there is none
    detail: str = ""

    @classmethod
    def of(cls, utterance: Utterance, detail: str) -> "Example":
        """A row that has no line is named by its audio."""
        if not utterance.line:
            detail = f"{utterance.name}: {detail}"
        return cls(str(utterance.manifest or Path()), utterance.line, detail)


@dataclass
class Tally:
    """How many rows or files show something, and the first of them."""

    count: int = 0
    first: list[Example] = field(default_factory=list)

    def add(self, utterance: Utterance, detail: str) -> None:
        self.count += 1
        if len(self.first) < MOST_EXAMPLES:
            self.first.append(Example.of(utterance, detail))

    def merge(self, later: "Tally") -> None:
        self.count += later.count
        self.first = [*self.first, *later.first][:MOST_EXAMPLES]


@dataclass
class Observations:
    garbled_text: Tally = field(default_factory=Tally)
    rare_characters: Tally = field(default_factory=Tally)
    digits: Tally = field(default_factory=Tally)
    bracketed_notes: Tally = field(default_factory=Tally)
    short_transcripts: Tally = field(default_factory=Tally)
    copied_audio: Tally = field(default_factory=Tally)
    unnamed_audio: Tally = field(default_factory=Tally)
    by_character: dict[str, Tally] = field(default_factory=dict)  # the rows of each rare character
