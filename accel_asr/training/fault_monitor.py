"""Reports unreadable audio and steps with a non-finite gradient, and ends the run when there are too many."""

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

_MAX_KEYS_IN_A_WARNING = 8
_MAX_KEYS_IN_AN_ERROR = 20


@dataclass(frozen=True)
class SkippedStep:
    """This rank's micro-batches in a step that was skipped because its gradient was not finite."""

    step: int
    rows: list[list[int]]  # each micro-batch's utterances, as indices into the training corpus
    losses: list[float]  # each micro-batch's loss
    loss_scale: float  # the fp16 loss scale after the step, or 0 if the loss is not scaled


@dataclass(frozen=True)
class FaultLimits:
    max_unreadable: int  # `data.max_unreadable`
    max_skipped_steps: int  # `train.max_skipped_steps`
    epoch_utterances: int  # the number of utterances in an epoch; it is an error if all are unreadable


@dataclass
class FaultMonitor:
    """All ranks call each method together.

    No checkpoint is saved for an error that is raised here. A resume therefore repeats the steps that went wrong.
    """

    ranks: Ranks
    corpus: Corpus
    reporter: Reporter
    limits: FaultLimits
    # The keys of the utterances in the current streak of skipped steps. The dict serves as an ordered set.
    _streak_keys: dict[str, None] = field(default_factory=dict)

    def record_unreadable(self, micro_batches: Sequence[Batch], state: State) -> None:
        """Warns of this step's unreadable utterances, counts them in `state`, and raises if the epoch has too many."""
        local_failures = [failure for batch in micro_batches for failure in batch.failures]
        failures = [failure for from_rank in self.ranks.all_gather(local_failures) for failure in from_rank]
        for failure in failures:
            self.reporter.warn(f"Skipped in epoch {state.epoch}: {failure}")
        state.unreadable += len(failures)
        if state.unreadable > self.limits.max_unreadable:
            raise UserError(
                f"{format_count(state.unreadable, 'utterance')} could not be read in epoch {state.epoch}, more than "
                f"data.max_unreadable = {self.limits.max_unreadable}. The last: {failures[-1]}"
            )
        if state.unreadable >= self.limits.epoch_utterances:
            raise UserError(f"Epoch {state.epoch} was empty: no utterance could be read. The last: {failures[-1]}")

    def record_skipped_step(self, skipped: SkippedStep, state: State) -> None:
        """Warns of a skipped step, counts it in `state`, and raises after too many in a row.

        A step's results are read with a delay, so `state.step` may be a few steps past `skipped.step`.
        """
        local_batches = list(zip(skipped.rows, skipped.losses, strict=True))
        batches = [batch for from_rank in self.ranks.all_gather(local_batches) for batch in from_rank]
        with_bad_loss = [rows for rows, loss in batches if not math.isfinite(loss)]
        if not with_bad_loss and skipped.loss_scale >= 1:
            # The losses are finite, and only the scaled gradient overflowed. That is how fp16 finds its loss scale, so
            # it is no fault. A scale below 1 cannot explain an overflow, because it does not enlarge the gradient.
            self.reporter.note(
                f"Step {skipped.step} overflowed and was skipped. The loss scale is now {skipped.loss_scale:g}."
            )
            return

        suspects = with_bad_loss or [rows for rows, _ in batches]  # a bad gradient cannot be traced to one micro-batch
        keys = [self.corpus.utterances[row].key for rows in suspects for row in rows]
        self._warn_of_skipped_step(skipped.step, "loss" if with_bad_loss else "gradient", keys)

        if state.skipped_in_a_row == 0:
            self._streak_keys.clear()
        self._streak_keys.update(dict.fromkeys(keys))
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row >= self.limits.max_skipped_steps:
            utterances = format_list(self._streak_keys, _MAX_KEYS_IN_AN_ERROR)
            detail = f"That is train.max_skipped_steps. The utterances were {utterances}."
            raise divergence_error(skipped.step, state.skipped_in_a_row, detail)

    def _warn_of_skipped_step(self, step: int, cause: str, keys: Sequence[str]) -> None:
        utterances = format_list(keys, _MAX_KEYS_IN_A_WARNING)
        self.reporter.warn(f"Step {step} was skipped: its {cause} is not finite. Utterances: {utterances}")
        if len(keys) > _MAX_KEYS_IN_A_WARNING:
            self.reporter.note(f"All of them: {', '.join(keys)}")


def divergence_error(step: int, skipped_in_a_row: int, detail: str) -> RunError:
    """Returns the error for a run whose last steps, up to `step`, were all skipped."""
    # The last step that changed the weights may have ruined them. Steps count from 1, so the message never says 0.
    last_update = max(step - skipped_in_a_row, 1)
    return RunError(
        f"For {format_count(skipped_in_a_row, 'step')} in a row, the loss or the gradient was not finite. {detail} "
        f"Check the data, or resume a checkpoint from before step {last_update} with a lower optim.lr or another "
        "train.precision. To resume any checkpoint but the newest, add --set output_dir=NEW."
    )
