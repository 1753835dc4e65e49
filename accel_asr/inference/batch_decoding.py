"""Decoding one micro-batch. It is halved if it does not fit in memory, and decoded again if fp16 overflows."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from accel_asr.data.sampling.batches import Batch, Batches
from accel_asr.engine.devices import explain_unsupported_mps_op
from accel_asr.errors import RunError, found_no_kernel, is_out_of_memory
from accel_asr.job import DecodeSection
from accel_asr.models.family import Family
from accel_asr.models.transcript import Transcript
from accel_asr.training import metric_accumulator as totals
from accel_asr.utils.seeding import Stream, seed_everything


@dataclass
class Decoded:
    """What a micro-batch, or a part of one, gave."""

    index: int
    hypotheses: dict[int, str | Transcript] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=dict)
    too_large: str = ""  # names an utterance that does not fit in memory on its own


@dataclass(frozen=True)
class BatchDecoder:
    family: Family
    model: nn.Module
    batches: Batches  # collates the halves of a micro-batch
    settings: DecodeSection
    device: torch.device
    half_type: torch.dtype | None
    with_loss: bool
    in_training: bool  # the engine has then tied the model to its own precision

    def decode(self, batch: Batch) -> list[Decoded]:
        """Takes a micro-batch that is still on the host."""
        index, rows = batch.plan.index, batch.rows
        if not rows:
            return [Decoded(index, failures=batch.failures)]
        try:
            return [self._decode_retrying_overflow(batch)]
        except (RuntimeError, MemoryError, TypeError) as error:
            if not (is_out_of_memory(error) or (found_no_kernel(error) and len(rows) > 1)):
                explain_unsupported_mps_op(error)
                raise
        # The error's traceback held the failed pass's tensors, so they can only be freed here.
        gc.collect()
        torch.cuda.empty_cache()
        if len(rows) == 1:
            return [Decoded(index, too_large=f"{self.batches.corpus.utterances[rows[0]].key} ({batch.seconds:.1f} s)")]
        parts = [Decoded(index, failures=batch.failures)]
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            if not parts[-1].too_large:
                parts += self.decode(self.batches[replace(batch.plan, rows=half)])
        return parts

    def _decode_retrying_overflow(self, batch: Batch) -> Decoded:
        """A model that was trained in bf16 or fp32 may overflow fp16, and would then write nonsense."""
        if self.half_type != torch.float16 or self.in_training:
            return self._decode(batch, self.half_type)
        with self._recording_finite_outputs() as finite:
            decoded = self._decode(batch, self.half_type)
        if not finite or torch.stack(finite).all():
            return decoded
        return self._decode(batch, torch.bfloat16)  # fp32 could not use a base that is held in half precision

    @contextmanager
    def _recording_finite_outputs(self) -> Iterator[list[Tensor]]:
        """Yields whether each output of a linear layer outside the blocks is finite. Any overflow spreads to those."""
        finite: list[Tensor] = []
        in_blocks = {module for block in self.family.blocks(self.model) for module in block.modules()}

        def note(layer: nn.Module, inputs: object, output: Tensor) -> None:
            finite.append(output.isfinite().all())

        with ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, nn.Linear) and module not in in_blocks:
                    hooks.enter_context(module.register_forward_hook(note))
            yield finite

    @torch.no_grad()
    def _decode(self, batch: Batch, half_type: torch.dtype | None) -> Decoded:
        batch = batch.to(self.device, non_blocking=self.device.type == "cuda")
        seed_everything(0, Stream.VALIDATE, 0, batch.plan.index, self.device)
        with torch.autocast(self.device.type, half_type, enabled=half_type is not None):
            texts = self.family.decode(self.model, batch.inputs, self.settings)
            if len(texts) != len(batch.rows):
                raise RunError(f"The family's `decode` gave {len(texts)} hypotheses for {len(batch.rows)} utterances.")
            decoded = Decoded(batch.plan.index, dict(zip(batch.rows, texts, strict=True)), batch.failures)
            if self.with_loss and batch.count:
                output = self.model(**(batch.loss_inputs or batch.inputs))
                sums = totals.sums_of(output, batch.count, self.family.metrics)
                decoded.sums = {name: float(value) for name, value in sums.items()}
        return decoded
