"""Every use of DeepSpeed's private or undocumented names, each behind a small function or class.

DeepSpeed may rename or drop these in any release. tests/engine/test_deepspeed_private.py then fails, and this is the
only file to repair.
"""

import math
from typing import Any

import deepspeed
from deepspeed.runtime.fp16.loss_scaler import LossScalerBase
from torch import Tensor

# What DeepSpeed wraps a torch optimizer in. ZeRO-1 and ZeRO-2 share one class, and ZeRO-3 has another.
ZeroOptimizer = Any

# These are the defaults of torch's GradScaler, which the other engines use.
_INITIAL_SCALE = 65536.0
_GROWTH_INTERVAL = 2000
_GROWTH_FACTOR = 2.0
_BACKOFF_FACTOR = 0.5


class LossScaler(LossScalerBase):
    """Dynamic loss scaling for fp16 autocast over fp32 weights, which follows torch's GradScaler.

    DeepSpeed's own `torch_autocast` is of no use here, since it clips the gradients before it unscales them.
    """

    def __init__(self) -> None:
        super().__init__(_INITIAL_SCALE)
        self.cur_scale: float  # DeepSpeed multiplies the loss by this
        self._growth_steps = 0  # the number of optimizer steps since the scale last changed

    def update_scale(self, overflow: bool) -> None:
        """Lowers the scale after an overflow, and raises it after many steps without one. DeepSpeed calls this."""
        self._growth_steps += 1
        if overflow or self._growth_steps == _GROWTH_INTERVAL:
            self.cur_scale *= _BACKOFF_FACTOR if overflow else _GROWTH_FACTOR
            self._growth_steps = 0

    def read(self) -> tuple[float, int]:
        """Returns the scale, and the number of steps since it last changed."""
        return self.cur_scale, self._growth_steps

    def restore(self, saved: tuple[float, int]) -> None:
        """Goes on from what `read` returned."""
        self.cur_scale, self._growth_steps = saved


def install_loss_scaler(optimizer: ZeroOptimizer) -> LossScaler:
    """Makes the optimizer scale the loss with a new `LossScaler`, and returns that scaler."""
    scaler = LossScaler()
    optimizer.loss_scaler = scaler
    return scaler


def disable_shared_memory_transport() -> None:
    """Keeps DeepSpeed on a CPU from spending over a minute to compile a transport that works on one machine only."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def read_gradient_norm(optimizer: ZeroOptimizer) -> float:
    """Returns the last step's gradient norm before clipping, or NaN if DeepSpeed skipped that step."""
    return math.nan if optimizer.overflow else float(optimizer._global_grad_norm)


def flat_partitions(optimizer: ZeroOptimizer, stage: int) -> list[Tensor]:
    """Returns the tensors that the torch optimizer really steps: this rank's slice of each flattened group."""
    if stage == 3:
        return optimizer.fp32_partitioned_groups_flat
    return optimizer.single_partition_of_fp32_groups


def link_optimizer_state(optimizer: ZeroOptimizer, stage: int) -> None:
    """Links every parameter to its part of the flat optimizer state, so that DeepSpeed's getters and setters find it.

    ZeRO-1 and ZeRO-2 link only once, after the first parameter group's first step, when the other groups have no state.
    This makes them link again. ("hp" in their names stands for high precision, meaning the fp32 partitions.)
    ZeRO-3 needs no links.
    """
    if stage < 3:
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether the tensor is a parameter that ZeRO-3 has split between the ranks."""
    return hasattr(tensor, "ds_id")


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's flat slice of a parameter that ZeRO-3 has split. Any other tensor is returned as it is."""
    return getattr(tensor, "ds_tensor", tensor)
