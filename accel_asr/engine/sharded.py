"""What FSDP and DeepSpeed have in common."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from rich.filesize import decimal
from torch import nn

from accel_asr.engine import memory
from accel_asr.engine.plain import Engine
from accel_asr.errors import TooLargeToDecode, UserError


class ShardedEngine(Engine):
    sharded = True

    def place(self, model: nn.Module) -> None:
        """The engine moves the model itself, as the whole of it may not fit."""

    def prepare(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, blocks: Sequence[nn.Module], skips_parameters: bool
    ) -> None:
        if skips_parameters:
            raise UserError(
                f"This model skips parameters in some steps, which would deadlock {self.name}. Use DDP; or, if the "
                "job sets model.layerdrop, set it to 0."
            )
        self._whole_bytes = sum(parameter.nbytes for parameter in model.parameters())
        # A copy of the structure with no weights, taken before the engine adds its hooks.
        hollow: dict[int, Any] = {id(p): nn.Parameter(p.new_empty(0), requires_grad=False) for p in model.parameters()}
        self._twin = copy.deepcopy(model, hollow).to(self.device).eval()
        # Inside `forward`, since DeepSpeed switches off an autocast around it.
        model.forward = self.autocast()(model.forward)  # type: ignore[operator]
        super().prepare(model, optimizer, blocks, skips_parameters)

    def _require_room_for_the_whole_model(self) -> None:
        """A rank that ran out of memory while gathering would leave the others waiting, and none could save."""
        is_gathered_on_a_gpu = self.device.type == "cuda" and self.shares[0] < 1
        if is_gathered_on_a_gpu and any(self.ranks.all_gather(memory.free_bytes(self.device) < self._whole_bytes)):
            raise TooLargeToDecode(
                f"Out of memory for validation, which gathers all {decimal(self._whole_bytes)} of weights on each GPU. "
                "Resume on more ranks, or without data.valid."
            )

    @contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """Gathers the weights into the twin for the time being. The optimizer's state stays sharded."""
        self._require_room_for_the_whole_model()
        self._share_statistics()
        tensors = dict(self._twin.named_parameters()) | dict(self._twin.named_buffers())
        try:
            for name, whole in self.weights(list(tensors)):
                tensors[name].data = whole.to(self.device)
            yield self._twin
        finally:
            for parameter in self._twin.parameters():
                parameter.data = parameter.new_empty(0)
