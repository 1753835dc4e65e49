"""The engine for FSDP 2, which shards the weights, the gradients and the optimizer state, block by block.

`accelerate launch` passes the FSDP settings of its configuration file on in environment variables named FSDP_*.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import clear_environment
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from accel_asr.engine import accelerate_private, launcher
from accel_asr.engine.base import MemoryFractions
from accel_asr.engine.sharded import ShardedEngine
from accel_asr.errors import UserError

# FSDP 1 and FSDP 2 each have a variable that says whether the weights are sharded again after the forward pass.
_RESHARD_VARIABLES = ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD")
# What their values mean. FSDP 2 takes a boolean, and FSDP 1 the name or the number of a strategy.
_RESHARD_VALUES = {
    "true": True,
    "false": False,
    "full_shard": True,
    "shard_grad_op": False,
    "1": True,  # FULL_SHARD
    "2": False,  # SHARD_GRAD_OP
    "none": True,  # the launch configuration leaves it unset
}
# Accelerate's plugin gets to read only these FSDP_* variables. The others may hold settings for FSDP 1.
_FORWARDED_VARIABLES = (
    "FSDP_OFFLOAD_PARAMS",
    "FSDP_MIN_NUM_PARAMS",
    "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "FSDP_AUTO_WRAP_POLICY",
)


def _read_reshard_after_forward() -> bool:
    """Returns whether the weights are sharded again after the forward pass. They are, unless a variable says no."""
    reshard = True
    for variable in _RESHARD_VARIABLES:
        value = os.environ.get(variable, "true").lower()
        if value not in _RESHARD_VALUES:
            raise UserError(f"{variable.lower()} = {value.upper()} is not supported. Use FULL_SHARD or SHARD_GRAD_OP.")
        if not _RESHARD_VALUES[value]:
            reshard = False
    return reshard


def _build_plugin() -> FullyShardedDataParallelPlugin:
    """Returns Accelerate's plugin for FSDP 2 with the launcher's settings, even if those were written for FSDP 1."""
    if launcher.read_flag("FSDP_ACTIVATION_CHECKPOINTING"):
        raise UserError(
            "Remove fsdp_activation_checkpointing from the launch configuration, and set train.gradient_checkpointing."
        )
    reshard = _read_reshard_after_forward()
    # The plugin reads its settings from the environment, so it is built inside a temporary, filtered one.
    environment = {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}  # a default, which the launcher's value replaces
    for name, value in os.environ.items():
        if not name.startswith("FSDP_") or name in _FORWARDED_VARIABLES:
            environment[name] = value
    with clear_environment():
        os.environ.update(environment)
        return FullyShardedDataParallelPlugin(
            fsdp_version=2,
            reshard_after_forward=reshard,
            cpu_ram_efficient_loading=False,  # every rank has loaded the weights already
        )


class FsdpEngine(ShardedEngine):
    """Trains with FSDP 2. Each parameter, gradient and optimizer moment is a `DTensor`, of which a rank holds a shard.

    `Engine` describes the methods that this class overrides.
    """

    def _accelerator_options(self) -> dict[str, Any]:
        if self.ranks.on_cpu and torch.accelerator.is_available():
            raise UserError(
                "FSDP puts the weights on any GPU that torch sees, but this run is to use the CPU. "
                'Hide the GPUs with CUDA_VISIBLE_DEVICES="", or use DDP.'
            )
        return {**super()._accelerator_options(), "fsdp_plugin": _build_plugin()}

    def _configure_wrapping(self, model: nn.Module, blocks: Sequence[nn.Module], skips_parameters: bool) -> None:
        """Makes each repeated block a unit of sharding, and leaves half precision to autocast."""
        super()._configure_wrapping(model, blocks, skips_parameters)
        plugin = self.accelerator.state.fsdp_plugin
        # FSDP's own mixed precision would also cast the input audio and the normalisation layers.
        plugin.mixed_precision_policy = None
        model_classes = {type(module).__name__ for module in model.modules()}
        missing_classes = set(plugin.transformer_cls_names_to_wrap or ()) - model_classes
        if missing_classes:
            raise UserError(
                f"fsdp_transformer_layer_cls_to_wrap names {missing_classes.pop()}, which this model lacks. Remove it."
            )
        accelerate_private.set_fsdp_block_classes(model, {type(block).__name__ for block in blocks})

    @property
    def memory_fractions(self) -> MemoryFractions:
        shard = self._shard_fraction(is_offloaded=launcher.read_flag("FSDP_OFFLOAD_PARAMS"))
        return MemoryFractions(
            weights=shard if self.accelerator.state.fsdp_plugin.reshard_after_forward else 1.0,
            # While a step accumulates gradients, they stay whole until its last micro-batch.
            gradients=shard if self.accumulate == 1 else 1.0,
            optimizer=shard,
        )

    def _gather(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            return tensor.to(self.device).full_tensor()  # type: ignore[attr-defined]
        return tensor

    def _shard_like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return super()._shard_like(whole, parameter)
        # With no source rank, each rank cuts its shard from its own copy of the tensor, and nothing is sent.
        sharded = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
        return sharded.to(parameter.device, parameter.dtype, copy=True)

    def _local_shard(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor
