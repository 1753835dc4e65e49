"""Unreadable audio and non-finite steps. Each is named, and too many stop the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from accel_asr.checkpoint.state import State
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Batch
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import RunError, UserError
from accel_asr.reporting.reporter import Reporter
from accel_asr.utils.text import format_count, format_list


@dataclass(frozen=True)
class SkippedStep:
    """One rank's part in a step whose gradient was not finite."""

    step: int
    rows: list[list[int]]  # of each micro-batch
    losses: list[float]
    loss_scale: float  # after the step; 0 where the loss is not scaled


@dataclass
class FaultMonitor:
    """All ranks call each method together. An error is not saved: the resume must get to repeat the lost steps."""

    ranks: Ranks
    corpus: Corpus
    epoch_utterances: int
    reporter: Reporter
    max_unreadable: int
    max_skipped_steps: int
    _suspects: dict[str, None] = field(default_factory=dict)

    def unreadable(self, window: Sequence[Batch], state: State) -> None:
        own = [failure for batch in window for failure in batch.failures]
        failures = [failure for share in self.ranks.all_gather(own) for failure in share]
        for failure in failures:
            self.reporter.warn(f"Skipped in epoch {state.epoch}: {failure}")
        state.unreadable += len(failures)
        if state.unreadable > self.max_unreadable:
            raise UserError(
                f"{format_count(state.unreadable, 'utterance')} could not be read in epoch {state.epoch}, more than "
                f"data.max_unreadable = {self.max_unreadable}. The last: {failures[-1]}"
            )
        if state.unreadable >= self.epoch_utterances:
            raise UserError(f"Epoch {state.epoch} was empty: no utterance could be read. The last: {failures[-1]}")

    def skipped(self, skipped: SkippedStep, state: State) -> None:
        """The run may be a few steps further by now."""
        own = list(zip(skipped.rows, map(math.isfinite, skipped.losses), strict=True))
        batches = [batch for share in self.ranks.all_gather(own) for batch in share]
        at_fault = [rows for rows, finite in batches if not finite]
        step, scale = skipped.step, skipped.loss_scale
        if not at_fault and scale >= 1:
            self.reporter.note(f"Step {step} overflowed and was skipped. The loss scale is now {scale:g}.")
            return
        keys = [self.corpus.utterances[row].key for rows in at_fault or [rows for rows, _ in batches] for row in rows]
        what = f"Step {step} was skipped: its {'loss' if at_fault else 'gradient'} is not finite. Utterances:"
        self.reporter.warn(f"{what} {format_list(keys, 8)}")
        if len(keys) > 8:
            self.reporter.note(f"All of them: {', '.join(keys)}")
        self._suspects = (self._suspects if state.skipped_in_a_row else {}) | dict.fromkeys(keys)
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row >= self.max_skipped_steps:
            raise RunError(
                f"{streak(state)} That is train.max_skipped_steps. The utterances were {format_list(self._suspects, 20)}. "
                + way_back(step, state.skipped_in_a_row)
            )


def streak(state: State) -> str:
    return f"For {format_count(state.skipped_in_a_row, 'step')} in a row, the loss or the gradient was not finite."


def way_back(step: int, skipped_in_a_row: int) -> str:
    return (
        f"Check the data, or resume a checkpoint from before step {max(step - skipped_in_a_row, 1)} with a "
        "lower optim.lr or another train.precision. Any but the newest needs --set output_dir=NEW."
    )
