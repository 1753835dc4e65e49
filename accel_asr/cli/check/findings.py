"""What `check` reports, in words and as JSON."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel_asr.cli.check import observations
from accel_asr.data.checks.observations import Observations
from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.utterance import Fault
from accel_asr.reporting.terminal import format_corpus_size
from accel_asr.utils.text import format_count

WARNING = "Warning: "  # a family's note that starts so is shown by `check` too

_EDGES = [0, 1, 2, 5, 10, 15, 20, 30, 60]
_BAR = 30
_SAID_ELSEWHERE = re.compile("empty transcript|no text covers")


def statistics(rows: Rows) -> dict[str, Any]:
    seconds, (rates, counts) = rows.column("seconds"), np.unique(rows.column("rate"), return_counts=True)
    lengths = np.bincount(np.searchsorted(_EDGES, seconds, "right") - 1, minlength=len(_EDGES)).tolist()
    return {
        "utterances": len(rows),
        "seconds": round(float(seconds.sum()), 3),
        "empty_transcripts": int(np.count_nonzero(rows.column("flags") & Flag.EMPTY)),
        "speakers": int(np.count_nonzero(np.unique(rows.column("speaker")))),
        "sample_rates": dict(zip(map(str, rates.tolist()), counts.tolist(), strict=True)),
        "lengths": [{"from_seconds": edge, "utterances": count} for edge, count in zip(_EDGES, lengths, strict=True)],
        "remarks": list(rows.remarks()),
    }


@dataclass
class Findings:
    sets: dict[str, dict[str, Any]] = field(default_factory=dict)  # the statistics of each one's usable rows
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    observations: Observations = field(default_factory=Observations)
    uncovered_seconds: float = 0.0

    @property
    def problems(self) -> list[Fault]:
        return sorted(dict.fromkeys(self.faults), key=lambda fault: (str(fault.file), fault.line))

    def fields(self) -> dict[str, Any]:
        totals = {name: sum(one[name] for one in self.sets.values()) for name in ("utterances", "empty_transcripts")}
        return {
            **totals,
            "seconds": round(sum(one["seconds"] for one in self.sets.values()), 3),
            "uncovered_speech_seconds": round(self.uncovered_seconds, 3),
            "problems": [{"file": str(one.file), "line": one.line, "reason": one.message} for one in self.problems],
            "sets": self.sets,
            "observations": observations.fields(self.observations),
            "warnings": self.warnings,
            "notes": self.notes,
        }

    def lines(self) -> Iterator[str]:
        problems = self.problems
        yield from [*map(str, problems), ""] if problems else ()
        for name, facts in self.sets.items():
            yield from _set_lines(name, facts)
        yield from observations.lines(self.observations)
        yield from (f"{WARNING}{warning}" for warning in self.warnings)
        yield from self.notes
        if self.uncovered_seconds:
            yield f"No text covers {self.uncovered_seconds:,.1f} s of speech. It is not trained on."
        yield f"{format_count(len(problems), 'problem')}:" if problems else "No problems."
        for kind, count in Counter(one.kind or "that stop a run until they are mended" for one in problems).items():
            yield f"  {count:,} {kind}"


def _set_lines(name: str, facts: dict[str, Any]) -> Iterator[str]:
    yield f"{name}: {format_corpus_size(facts['utterances'], facts['seconds'])} usable"
    if facts["utterances"]:
        speakers = f"; {format_count(facts['speakers'], 'speaker')}" * bool(facts["speakers"])
        yield f"  {format_count(facts['empty_transcripts'], 'empty transcript')}{speakers}"
        yield "  sample rates: " + ", ".join(f"{count:,} at {rate} Hz" for rate, count in facts["sample_rates"].items())
        yield from (f"  {remark}" for remark in facts["remarks"] if not _SAID_ELSEWHERE.search(remark))
        counts = [one["utterances"] for one in facts["lengths"]]
        for number in range(*np.flatnonzero(counts)[[0, -1]] + [0, 1]):
            label = (
                f"{_EDGES[number]} to {_EDGES[number + 1]} s" if number + 1 < len(_EDGES) else f"from {_EDGES[-1]} s"
            )
            yield f"  {label:>10} {counts[number]:>10,} {'#' * -(-_BAR * counts[number] // max(counts))}".rstrip()
    yield ""
