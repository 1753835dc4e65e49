"""Holds everything that `check` found, and formats it as text or as JSON."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from accel_asr.cli.check.observations import format_observations, observations_to_json
from accel_asr.cli.check.statistics import SetStatistics, format_set
from accel_asr.data.checks.observations import Observations
from accel_asr.data.utterance import Fault
from accel_asr.utils.text import format_count

# Starts each printed warning. A model family (a kind of model) also starts those `notes()` with it that are warnings.
WARNING_PREFIX = "Warning: "


@dataclass
class Findings:
    """The result of a check.

    Attributes:
        sets: The statistics of each set's usable rows, by the name of the set.
        faults: What is wrong with the data, each with its file and line. They are in the order found, and one may
            occur twice. Only faults change the command's exit code.
        notes: Remarks on what the command did, such as which files it wrote.
        warnings: The warnings that training would print too.
        observations: What is odd in the data without being a fault, such as digits in transcripts.
        uncovered_seconds: The duration of the speech that no transcript covers.
    """

    sets: dict[str, SetStatistics] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    observations: Observations = field(default_factory=Observations)
    uncovered_seconds: float = 0.0

    @property
    def problems(self) -> list[Fault]:
        """The faults as they are reported: each once, sorted by file and line."""
        distinct = dict.fromkeys(self.faults)
        return sorted(distinct, key=lambda fault: (str(fault.file), fault.line))

    def to_json(self) -> dict[str, Any]:
        """Returns the object that `check --json` prints."""
        sets = self.sets.values()
        return {
            "utterances": sum(statistics.utterances for statistics in sets),
            "empty_transcripts": sum(statistics.empty_transcripts for statistics in sets),
            "seconds": round(sum(statistics.seconds for statistics in sets), 3),
            "uncovered_speech_seconds": round(self.uncovered_seconds, 3),
            "problems": [
                {"file": str(fault.file), "line": fault.line, "reason": fault.message} for fault in self.problems
            ],
            "sets": {name: asdict(statistics) for name, statistics in self.sets.items()},
            "observations": observations_to_json(self.observations),
            "warnings": self.warnings,
            "notes": self.notes,
        }

    def format_lines(self) -> Iterator[str]:
        """Yields the lines of the printed report. The summary comes last, so a long list cannot scroll it away."""
        problems = self.problems
        if problems:
            yield from map(str, problems)
            yield ""
        for name, statistics in self.sets.items():
            yield from format_set(name, statistics)
            yield ""
        yield from format_observations(self.observations)
        for warning in self.warnings:
            yield f"{WARNING_PREFIX}{warning}"
        yield from self.notes
        if self.uncovered_seconds:
            yield f"No text covers {self.uncovered_seconds:,.1f} s of speech. It is not trained on."
        yield from _format_summary(problems)


def _format_summary(problems: list[Fault]) -> Iterator[str]:
    """Yields the number of problems of each kind.

    A kind is a phrase such as "with no transcript". A fault without a kind is called an error: a run cannot get around
    it by leaving a row out, and refuses to start.
    """
    if not problems:
        yield "No problems."
        return
    counts = Counter(fault.kind for fault in problems if fault.kind)
    errors = len(problems) - counts.total()
    indent = ""
    if counts:
        indent = "  "
        yield f"{format_count(len(problems), 'problem')}:"
        for kind, count in counts.items():
            yield f"{indent}{count:,} {kind}"
    if errors:
        pronoun = "it" if errors == 1 else "them"
        yield f"{indent}{format_count(errors, 'error')}. Fix {pronoun} before training."
