"""The common base of the FSDP and DeepSpeed engines, which split the training state between the ranks.

A sharded model communicates in every forward pass, so all ranks must run the same number of passes. Decoding takes a
different number on each rank. Validation therefore runs on a second, unsharded copy of the model, which is called the
validation model here. It has weights only while it is in use.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from rich.filesize import decimal
from torch import nn

from accel_asr.engine import memory
from accel_asr.engine.base import Engine
from accel_asr.errors import TooLargeToDecode, UserError


def _copy_without_weights(model: nn.Module) -> nn.Module:
    """Returns a deep copy of the model in which every parameter is an empty tensor."""
    # `deepcopy` looks each object up by its id in this dict, and takes what it finds there for the object's copy.
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.new_empty(0), requires_grad=False)
    return copy.deepcopy(model, memo)


class ShardedEngine(Engine):
    """An engine under which a rank may hold only a part of the weights, the gradients and the optimizer state."""

    sharded = True

    def place(self, model: nn.Module) -> None:
        """Does nothing. The whole model may not fit on the device, so `prepare` moves it there while sharding it."""

    def prepare(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, blocks: Sequence[nn.Module], skips_parameters: bool
    ) -> None:
        """Makes the validation model, and then shards the model and the optimizer. See `Engine.prepare`."""
        # The ranks exchange each parameter's shards or gradients. A rank that skipped one would leave the rest waiting.
        if skips_parameters:
            raise UserError(
                f"This model skips parameters in some steps, which would deadlock {self.name}. Use DDP; or, if the "
                "job sets model.layerdrop, set it to 0."
            )
        self._unsharded_bytes = sum(parameter.nbytes for parameter in model.parameters())
        # The copy must be made before FSDP or DeepSpeed adds its hooks to the model.
        self._validation_model = _copy_without_weights(model).to(self.device).eval()
        # Autocast goes inside `forward`, since DeepSpeed switches off an autocast that is entered around the call.
        model.forward = self.autocast()(model.forward)  # type: ignore[operator]
        super().prepare(model, optimizer, blocks, skips_parameters)

    def _shard_fraction(self, is_offloaded: bool) -> float:
        """Returns how much of a sharded tensor lies on this rank's device. Offloading takes it off a GPU."""
        if is_offloaded and self.device.type != "cpu":
            return 0.0
        return 1 / self.ranks.world_size

    def _require_room_for_the_whole_model(self) -> None:
        """Raises `TooLargeToDecode` on all ranks if the GPU of any rank has no room for the gathered weights.

        A rank that ran out of memory while gathering would leave the others waiting, and then none could save.
        """
        # A rank that already holds the whole weights, as under ZeRO-1 and ZeRO-2, has nothing to gather.
        if self.device.type != "cuda" or self.memory_fractions.weights >= 1:
            return
        lacks_room = memory.free_bytes(self.device) < self._unsharded_bytes
        if any(self.ranks.all_gather(lacks_room)):
            raise TooLargeToDecode(
                f"Out of memory for validation, which gathers all {decimal(self._unsharded_bytes)} of weights on each "
                "GPU. Resume on more ranks, or without data.valid."
            )

    @contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """Gathers the weights into the validation model, yields that model, and frees its weights afterwards.

        All ranks must enter this together. The optimizer state stays sharded.
        """
        self._require_room_for_the_whole_model()
        self._broadcast_buffers()
        model = self._validation_model
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        try:
            for name, whole in self.weights(list(tensors)):
                tensors[name].data = whole.to(self.device)
            yield model
        finally:
            for parameter in model.parameters():
                parameter.data = parameter.new_empty(0)
