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

WARNING_PREFIX = "Warning: "  # a family also marks the warnings among its notes with this


@dataclass
class Findings:
    """The result of a check. Only the faults change its exit code."""

    sets: dict[str, SetStatistics] = field(default_factory=dict)  # of each set's usable rows, by the set's name
    faults: list[Fault] = field(default_factory=list)  # in the order found, and perhaps repeated
    notes: list[str] = field(default_factory=list)  # on what the command did
    warnings: list[str] = field(default_factory=list)  # those that training would print too
    observations: Observations = field(default_factory=Observations)  # what is odd in the data, but is no fault
    uncovered_seconds: float = 0.0  # of speech that no transcript covers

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

    A fault without a kind is called an error. A run cannot get around it by leaving a row out, and refuses to start.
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
