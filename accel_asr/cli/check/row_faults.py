"""Checks each readable row of a set: its declared duration, the job's length limits, and what the model can take."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from accel_asr.data.audio.lengths import has_wrong_duration
from accel_asr.data.checks.text import has_too_much_text
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.reading import PART_ROWS
from accel_asr.data.sampling.problems import Problem, length_problem
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.models.family import Family
from accel_asr.utils.parallel import chunk_ranges, parallel_map

# Kinds of fault. Each continues a count in the summary, as in '3 with a wrong "duration"'.
_WRONG_DURATION = 'with a wrong "duration"'
_TOO_MUCH_TEXT = "with more text than their audio can hold"


class RowFault(NamedTuple):
    """A fault of one row of a set."""

    row: int  # the row's position in its set
    fault: Fault
    is_left_out: bool  # whether the row is unusable for training because of it


@dataclass(frozen=True)
class RowChecker:
    """Finds the faults of rows. With neither a family nor limits, it finds only those that any job would have."""

    family: Family | None = None  # the kind of model, with its vocabulary already fitted to the training data
    limits: DataSection | None = None  # gives min_seconds and max_seconds

    def find_faults(self, rows: Rows) -> Iterator[RowFault]:
        """Yields the faults of all rows in order. A large set is checked in several processes."""
        check_chunk = partial(self._check_chunk, Corpus.of(rows))
        with closing(parallel_map(check_chunk, chunk_ranges(len(rows), PART_ROWS))) as chunks:
            for faults in chunks:
                yield from faults

    def _check_chunk(self, corpus: Corpus, rows: range) -> list[RowFault]:
        faults: list[RowFault] = []
        for row in rows:
            faults += self._check_row(row, corpus.utterances[row], float(corpus.seconds[row]))
        return faults

    def _check_row(self, row: int, utterance: Utterance, seconds: float) -> Iterator[RowFault]:
        if has_wrong_duration(utterance, seconds):
            # The audio itself is readable, so the row stays usable.
            message = f'lasts {seconds:.2f} s, but its "duration" is {utterance.duration:g}.'
            yield RowFault(row, utterance.fault(message, _WRONG_DURATION), is_left_out=False)

        if problem := self._reason_to_leave_out(utterance, seconds):
            message = f"is an utterance {problem.reason}"
            if problem.detail:
                message += f": {problem.detail}"
            yield RowFault(row, utterance.fault(message.removesuffix(".") + ".", problem.reason), is_left_out=True)
        elif has_too_much_text(utterance.target, seconds):
            message = f"lasts {seconds:.2f} s, which is too short for its text of {len(utterance.target):,} characters."
            # With a family, the row has just passed the model's own check, so training would use it. Without one,
            # this rule of thumb is the only check of the text's length, so the row counts as unusable.
            yield RowFault(row, utterance.fault(message, _TOO_MUCH_TEXT), is_left_out=self.family is None)

    def _reason_to_leave_out(self, utterance: Utterance, seconds: float) -> Problem | None:
        """Returns why the job's limits or its model exclude the utterance from training, or None if they do not."""
        if self.limits and (problem := length_problem(self.limits, seconds)):
            return problem
        if self.family is None:
            return None if seconds else Problem("with no samples")
        try:
            return self.family.problem(utterance, seconds)
        except UserError as error:  # its message may start with the row's file and line, which the fault adds again
            return Problem("that the model refuses", str(error).removeprefix(f"{utterance.place}: "))
