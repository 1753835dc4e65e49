"""Counts the rows (utterances) that are left out of training, by reason, and stops a run that would lose too many.

Scored audio is the audio of the validation and test sets.
"""

import math
from collections.abc import Callable

from pydantic import BaseModel

from accel_asr.data.index.rows import RowNumbers, Rows
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.errors import UserError

# The reason for leaving out a training row whose audio the model is scored on.
ALSO_SCORED = "with audio that is also in a validation or test set"

_MAX_NAMES_PER_REASON = 10_000  # further utterances are only counted, which bounds the memory

# `data.max_left_out = "auto"` allows 20% of the rows, as a rule of thumb. It always allows five rows, since in a tiny
# corpus one or two are already over 20%.
_AUTO_SHARE = 0.2
_AUTO_MIN_ROWS = 5


class LeftOut(BaseModel):
    """The utterances that were left out. It is saved as JSON in the cache, so the names of its fields must stay.

    A reason is a phrase that follows a count, as in "3 with missing audio".
    """

    counts: dict[str, int] = {}  # for each reason, how many utterances were left out
    # For each reason, a description of each of the first utterances: its file, its line and the details.
    names: dict[str, list[str]] = {}
    unchecked: int = 0  # how many rows were not checked for being copies of scored audio in another format

    def add(self, reason: str, name: str) -> None:
        self.counts[reason] = self.counts.get(reason, 0) + 1
        if self.counts[reason] <= _MAX_NAMES_PER_REASON:
            self.names.setdefault(reason, []).append(name)

    def add_fault(self, fault: Fault) -> None:
        """Counts a row that could not be read from its manifest, or whose audio could not be read."""
        self.add(fault.kind or "", str(fault))  # a fault's `kind` is its reason, such as "with missing audio"

    def add_problem(self, utterance: Utterance, problem: Problem) -> None:
        """Counts an utterance that was read, but does not suit the run's settings or the model."""
        details = f"key {utterance.key}"
        if problem.detail:
            details += f", {problem.detail}"
        self.add(problem.reason, f"{utterance.place} ({details})")

    def add_rows(self, reason: str, rows: Rows, positions: RowNumbers, format_detail: Callable[[int], str]) -> None:
        """Counts the rows at these positions under one reason. It reads from disk only as many as `names` can hold."""
        total = self.counts.get(reason, 0) + len(positions)
        for row in positions[:_MAX_NAMES_PER_REASON].tolist():
            self.add_problem(rows[row], Problem(reason, format_detail(row)))
        if total:  # the loop has counted only the rows that it read
            self.counts[reason] = total

    def lines(self) -> list[str]:
        """Returns one line of text for each reason, with its count and its first utterance."""
        return [f"{count:,} {reason}, such as {self.names[reason][0]}" for reason, count in self.counts.items()]

    def refuse_too_many(self, kept: int, limit: float | str) -> None:
        """Raises `UserError` if no row is kept, or if more are left out than `limit` allows.

        `kept` is the number of rows that remain, and `limit` is `data.max_left_out`: a share, or "auto". Rows whose
        audio is also scored do not count towards the limit. They are still used for scoring, and it is common for a
        training manifest to list them too.
        """
        if not kept:
            message = self._list_reasons("No training utterance is left, so an epoch would be empty:")
            if ALSO_SCORED in self.counts:
                message += "\nUse data.hold_out, or set data.allow_overlap = true to train on what is scored."
            raise UserError(message)

        lost = sum(count for reason, count in self.counts.items() if reason != ALSO_SCORED)
        total = lost + kept
        if isinstance(limit, str):
            max_share = _AUTO_SHARE
            max_lost = max(max_share * total, _AUTO_MIN_ROWS)
        else:
            max_share = limit
            max_lost = max_share * total
        if lost > max_lost:
            heading = f"{lost:,} of {total:,} utterances would be left out, which is over {max_share:.0%}:"
            needed_share = math.ceil(100 * lost / total) / 100  # rounded up, so that the suggested value is enough
            raise UserError(
                f"{self._list_reasons(heading)}\n"
                f"`accel-asr check` names them all. To go on without them, set data.max_left_out = {needed_share:g}."
            )

    def _list_reasons(self, heading: str) -> str:
        return "\n  ".join([heading, *self.lines()])
