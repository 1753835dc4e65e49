"""Unreadable audio and non-finite steps. Each is named, and too many stop the run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from accel_asr.checkpoint.state import State
from accel_asr.data.batches import Batch
from accel_asr.data.corpus import Corpus
from accel_asr.engine.plain import Engine
from accel_asr.errors import RunError, UserError, counted, listed
from accel_asr.reporting.reporter import Reporter


@dataclass
class Faults:
    """All ranks call each method together. They return the error to stop with, so that the loop can save first."""

    engine: Engine
    corpus: Corpus
    reporter: Reporter
    max_unreadable: int
    max_skipped_steps: int
    _suspects: dict[str, None] = field(default_factory=dict)

    def unreadable(self, window: Sequence[Batch], state: State) -> RunError | None:
        own = [failure for batch in window for failure in batch.failures]
        failures = [failure for share in self.engine.ranks.collect(own) for failure in share]
        for failure in failures:
            self.reporter.warn(f"Skipped in epoch {state.epoch}: {failure}")
        state.unreadable += len(failures)
        if state.unreadable > self.max_unreadable:
            return UserError(
                f"{counted(state.unreadable, 'utterance')} could not be read in epoch {state.epoch}, more than "
                f"data.max_unreadable = {self.max_unreadable}. The last: {failures[-1]}"
            )
        if state.unreadable >= len(self.corpus):
            return UserError(f"Epoch {state.epoch} was empty: no utterance could be read. The last: {failures[-1]}")
        return None

    def skipped(self, window: Sequence[Batch], losses: Sequence[Tensor], state: State) -> RunError | None:
        own = [(batch.rows, bool(loss.isfinite())) for batch, loss in zip(window, losses, strict=True)]
        batches = [batch for share in self.engine.ranks.collect(own) for batch in share]
        at_fault = [rows for rows, finite in batches if not finite]
        scale = self.engine.loss_scale
        if not at_fault and scale is not None and scale[0] >= 1:
            self.reporter.note(
                f"Step {state.step} overflowed in fp16 and was skipped. The loss scale is now {scale[0]:g}."
            )
            return None
        keys = [self.corpus.utterances[row].key for rows in at_fault or [rows for rows, _ in batches] for row in rows]
        what = f"Step {state.step} was skipped: its {'loss' if at_fault else 'gradient'} is not finite. Utterances:"
        self.reporter.warn(f"{what} {listed(keys, 8)}")
        if len(keys) > 8:
            self.reporter.note(f"All of them: {', '.join(keys)}")
        self._suspects = (self._suspects if state.skipped_in_a_row else {}) | dict.fromkeys(keys)
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row < self.max_skipped_steps:
            return None
        return RunError(
            f"{counted(state.skipped_in_a_row, 'step')} in a row had a loss or gradient that is not finite "
            f"(train.max_skipped_steps), on the utterances {listed(self._suspects, 20)}. "
            "Check those, or resume with a lower optim.lr or another train.precision."
        )
