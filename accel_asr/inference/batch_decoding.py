"""Decodes one micro-batch. It is halved if it does not fit in memory, and decoded again if fp16 overflows.

A row is one utterance. The family is the code for one kind of model, such as Whisper, and it does the decoding itself.
"""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import torch
from torch import Tensor, nn

from accel_asr.data.sampling.batches import Batch, Batches, Inputs
from accel_asr.engine.devices import explain_unsupported_mps_op
from accel_asr.errors import RunError, is_missing_kernel, is_out_of_memory
from accel_asr.inference.loss_sums import sums_from_output
from accel_asr.job import DecodeSection
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Family
from accel_asr.models.transcript import Transcript
from accel_asr.utils.seeding import Stream, seed_everything

logger = logging.getLogger(__name__)


class Task(Enum):
    """What the model does with each utterance."""

    DECODE = auto()
    DECODE_WITH_WORDS = auto()  # the hypothesis also gets its words' times and confidences, if the model has them
    ALIGN = auto()  # the utterance's own transcript gets those, and nothing is decoded


def can_align(family: Family) -> bool:
    """Returns whether the family can do `Task.ALIGN`."""
    defines_align = type(family).align is not Family.align
    return defines_align and (not isinstance(family, BuiltinFamily) or family.has_word_times)


@dataclass
class DecodedBatch:
    """The outcome of a micro-batch, or of a part of one that had to be halved."""

    index: int  # the micro-batch's index in the batch plan; its halves have the same index
    hypotheses: dict[int, str | Transcript] = field(default_factory=dict)  # keyed by the row's index in the corpus
    failures: list[str] = field(default_factory=list)  # a message for each row whose audio could not be read
    sums: dict[str, float] = field(default_factory=dict)  # the summed loss and metrics; see `loss_sums.py`
    # The key and length of an utterance that does not fit in memory even on its own. It is empty if all have fitted.
    oversized_utterance: str = ""


@dataclass(frozen=True)
class BatchDecoder:
    """Decodes on one rank, and never communicates with the others."""

    family: Family
    model: nn.Module
    dataset: Batches  # loads and collates the halves of a micro-batch
    settings: DecodeSection
    device: torch.device
    half_type: torch.dtype | None  # the type to autocast to, or None for fp32
    with_loss: bool  # whether to compute the loss too, which takes another forward pass
    in_training: bool  # if True, the training engine has fixed the model's precision, so an overflow is not retried
    task: Task

    def decode(self, batch: Batch) -> list[DecodedBatch]:
        """Decodes a micro-batch that is still on the host. Returns one outcome, or several if it was halved."""
        index = batch.plan.index
        rows = batch.rows
        if not rows:  # none of its audio could be read
            return [DecodedBatch(index, failures=batch.failures)]
        try:
            return [self._decode_retrying_overflow(batch)]
        except (RuntimeError, MemoryError, TypeError) as error:  # an Apple GPU raises TypeError for float64
            # cuDNN reports a missing kernel for a batch that is too large, but also if it is badly installed. So for
            # a single row, that error is raised as it is.
            may_fit_in_halves = is_out_of_memory(error) or (is_missing_kernel(error) and len(rows) > 1)
            if not may_fit_in_halves:
                explain_unsupported_mps_op(error)
                raise
            logger.debug("A micro-batch of %d rows does not fit: %s", len(rows), str(error))
        # The error's traceback held the tensors of the failed pass, so they can be freed only here.
        gc.collect()
        torch.cuda.empty_cache()
        if len(rows) == 1:
            key = self.dataset.corpus.utterances[rows[0]].key
            return [DecodedBatch(index, oversized_utterance=f"{key} ({batch.seconds:.1f} s)")]

        # The halves hold only the readable rows, so this first outcome carries the messages about unreadable ones.
        outcomes = [DecodedBatch(index, failures=batch.failures)]
        middle = len(rows) // 2
        for half in (rows[:middle], rows[middle:]):
            if not outcomes[-1].oversized_utterance:  # one such utterance fails the whole evaluation
                outcomes += self.decode(self.dataset[replace(batch.plan, rows=half)])
        return outcomes

    def _decode_retrying_overflow(self, batch: Batch) -> DecodedBatch:
        """Decodes the batch, and decodes it again in bf16 if an activation overflowed fp16.

        A model that was trained in bf16 or fp32 can exceed fp16's smaller range, which turns its text into nonsense.
        """
        if self.half_type != torch.float16 or self.in_training:
            return self._decode(batch, self.half_type)
        with self._recording_finite_outputs() as finite_flags:
            decoded = self._decode(batch, self.half_type)
        if not finite_flags or torch.stack(finite_flags).all():
            return decoded
        logger.debug("Micro-batch %d overflowed fp16, so it is decoded in bf16", batch.plan.index)
        # fp32 is no option: without autocast, a pass fails on frozen weights that were loaded in half precision.
        return self._decode(batch, torch.bfloat16)

    @contextmanager
    def _recording_finite_outputs(self) -> Iterator[list[Tensor]]:
        """Yields a list that records, for each output of some linear layers, whether it is finite.

        Only layers outside the repeated blocks, such as the output projection, are watched. That is enough, since an
        infinity or a NaN from inside a block spreads to the layers that follow it.
        """
        finite_flags: list[Tensor] = []
        in_blocks = {module for block in self.family.blocks(self.model) for module in block.modules()}

        def record(layer: nn.Module, inputs: object, output: Tensor) -> None:
            finite_flags.append(output.isfinite().all())

        with ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, nn.Linear) and module not in in_blocks:
                    hooks.enter_context(module.register_forward_hook(record))
            yield finite_flags

    @torch.no_grad()
    def _decode(self, batch: Batch, half_type: torch.dtype | None) -> DecodedBatch:
        batch = batch.to(self.device, non_blocking=self.device.type == "cuda")
        # Any randomness in the model then depends only on the micro-batch, and not on the rank or the job's seed.
        seed_everything(seed=0, stream=Stream.VALIDATE, epoch=0, index=batch.plan.index, device=self.device)
        with torch.autocast(self.device.type, half_type, enabled=half_type is not None):
            hypotheses = self._run_task(batch.inputs)
            if len(hypotheses) != len(batch.rows):
                raise RunError(
                    f"The family's `decode` gave {len(hypotheses)} hypotheses for {len(batch.rows)} utterances."
                )
            decoded = DecodedBatch(batch.plan.index, dict(zip(batch.rows, hypotheses, strict=True)), batch.failures)
            if self.with_loss and batch.count:  # `count` is the number of targets that the loss is summed over
                # `loss_inputs` is set if some rows have no loss, such as those whose text is too long for CTC.
                output = self.model(**(batch.loss_inputs or batch.inputs))
                sums = sums_from_output(output, batch.count, self.family.metrics)
                decoded.sums = {name: float(value) for name, value in sums.items()}
        return decoded

    def _run_task(self, inputs: Inputs) -> Sequence[str | Transcript]:
        family = self.family
        if self.task is Task.ALIGN:
            return family.align(self.model, inputs)
        if self.task is Task.DECODE_WITH_WORDS and isinstance(family, BuiltinFamily) and family.has_word_times:
            return family.decode_with_words(self.model, inputs, self.settings)
        return family.decode(self.model, inputs, self.settings)
