"""The engine for DeepSpeed's ZeRO. Stage 1 shards the optimizer state, 2 also the gradients, and 3 also the weights.

ZeRO flattens each parameter group into one vector, of which each rank steps a slice, called its partition. Checkpoints
hold one whole tensor for each parameter under every engine, so this file converts between the two layouts.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state, safe_set_local_optimizer_state
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.engine import deepspeed_private, launcher, zero_config
from accel_asr.engine.base import LossScale, MemoryFractions, NamedTensors
from accel_asr.engine.ranks import Ranks
from accel_asr.engine.sharded import ShardedEngine
from accel_asr.job import OptimSection, TrainSection

# The first ZeRO stage that shards each of these. Every stage shards the optimizer state.
_GRADIENT_SHARDING_STAGE = 2
_WEIGHT_SHARDING_STAGE = 3


class ZeroEngine(ShardedEngine):
    """Trains with ZeRO-1, ZeRO-2 or ZeRO-3. `Engine` describes the methods that this class overrides."""

    _RELEASED_ATTRIBUTES = (*ShardedEngine._RELEASED_ATTRIBUTES, "_torch_optimizer")

    # The optimizer that was given to `prepare`. DeepSpeed replaces its parameters with this rank's partitions.
    _torch_optimizer: torch.optim.Optimizer

    def __init__(self, ranks: Ranks, train: TrainSection, optim: OptimSection, accumulate: int, cpu_bf16: bool) -> None:
        self._config = zero_config.read_config()
        self._stage: int = self._config["zero_optimization"]["stage"]
        self._scaler: deepspeed_private.LossScaler | None = None  # `prepare` sets it in fp16
        super().__init__(ranks, train, optim, accumulate, cpu_bf16)

    def _read_launcher_precision(self) -> str | None:
        return zero_config.find_precision(self._config) or super()._read_launcher_precision()

    def _read_launcher_accumulation(self) -> int | None:
        steps = self._config.get("gradient_accumulation_steps")
        return None if steps == 1 else steps  # `accelerate config` writes 1 when nobody chose a number

    def _accelerator_options(self) -> dict[str, Any]:
        launcher.require_same_as_job("gradient_clipping", self._config.get("gradient_clipping"), self._optim.clip_norm)
        config = zero_config.complete_config(self._config, self.accumulate, self._optim.clip_norm)
        # DeepSpeed is told to stay in fp32. Half precision is the autocast that `ShardedEngine.prepare` adds.
        return {"mixed_precision": "no", "deepspeed_plugin": zero_config.build_plugin(config)}

    @property
    def description(self) -> str:
        description = f"deepspeed ZeRO-{self._stage}"
        if any(zero_config.is_offloaded(self._config, section) for section in zero_config.OFFLOAD_SECTIONS):
            description += " with offload"
        return description

    @property
    def memory_fractions(self) -> MemoryFractions:
        weight_shard = self._shard_fraction(zero_config.is_offloaded(self._config, "offload_param"))
        optimizer_shard = self._shard_fraction(zero_config.is_offloaded(self._config, "offload_optimizer"))
        # Sharded gradients lie where the optimizer state does, so offloading that state moves them to the host too.
        gradients = optimizer_shard if self._stage >= _GRADIENT_SHARDING_STAGE else 1.0
        return MemoryFractions(
            weights=weight_shard if self._stage >= _WEIGHT_SHARDING_STAGE else 1.0,
            # ZeRO steps a copy of its partition, even in fp32. Like the gradients, that copy covers only the trained
            # weights, so it is counted with them.
            gradients=gradients + optimizer_shard,
            optimizer=optimizer_shard,
        )

    @property
    def _zero_optimizer(self) -> deepspeed_private.ZeroOptimizer:
        """DeepSpeed's optimizer, which lies between Accelerate's wrapper and the torch optimizer."""
        return self.optimizer.optimizer

    @property
    def _stepped_optimizer(self) -> torch.optim.Optimizer:
        return self._torch_optimizer

    # Setting up the model

    def prepare(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, blocks: Sequence[nn.Module], skips_parameters: bool
    ) -> None:
        self._torch_optimizer = optimizer
        warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # DeepSpeed's calls
        super().prepare(model, optimizer, blocks, skips_parameters)
        if self.precision == "fp16":
            self._scaler = deepspeed_private.install_loss_scaler(self._zero_optimizer)

    def _configure_wrapping(self, model: nn.Module, blocks: Sequence[nn.Module], skips_parameters: bool) -> None:
        """Under ZeRO-3, shards the weights early. DeepSpeed would otherwise first move all of them to the device.

        The base class's method is not called. It sets up DDP and torch's loss scaler, and DeepSpeed uses neither.
        """
        if self._stage < _WEIGHT_SHARDING_STAGE:
            return
        zero_section = self._config["zero_optimization"]
        offload = zero_section.get("offload_param") or {}
        deepspeed.zero.Init(
            module=model,
            dtype=torch.float32,
            # DeepSpeed refuses a configuration without a batch size. The 1 is only a placeholder.
            config_dict_or_path={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero_section},
            remote_device="cpu" if offload.get("device") == "cpu" else None,
            pin_memory=offload.get("pin_memory", False),
        )
        for buffer in model.buffers():  # buffers are not sharded, so each rank's device holds them whole
            buffer.data = buffer.to(self.device)

    # Taking a step

    def finish_step(self) -> float:
        """Only returns the gradient norm, or NaN for a skipped step.

        DeepSpeed has already clipped, stepped and cleared the gradients, in the step's last `accelerator.backward`.
        """
        return deepspeed_private.read_gradient_norm(self._zero_optimizer)

    def next_loss_scale(self) -> float:
        if self._scaler is None:
            return 0.0
        scale, _growth_steps = self._scaler.read()
        return scale

    # Reading and restoring the training state

    @property
    def loss_scale(self) -> LossScale | None:
        return None if self._scaler is None else self._scaler.read()

    def restore_loss_scale(self, saved: LossScale) -> None:
        if self._scaler is not None:
            self._scaler.restore(saved)

    def _gather(self, tensor: Tensor) -> Tensor:
        if not deepspeed_private.is_sharded(tensor):
            return tensor.detach()
        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()  # the gathered data is freed when the block ends

    def _local_shard(self, tensor: Tensor) -> Tensor:
        return deepspeed_private.local_shard(tensor)

    def _trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    def optimizer_state(self) -> NamedTensors:
        """Yields each parameter's whole optimizer tensors, under names such as `ctc.weight.exp_avg`.

        Each tensor is gathered from the ranks' partitions, so all ranks must iterate over the result together.
        """
        # All partitions have the same keys and the same step count, so the first one tells both.
        first_partition = deepspeed_private.flat_partitions(self._zero_optimizer, self._stage)[0]
        flat_state = self._torch_optimizer.state.get(first_partition, {})
        keys = sorted(key for key, value in flat_state.items() if value is not None)
        if not keys:  # no step has been taken yet, or the optimizer keeps no state, as SGD without momentum
            return
        deepspeed_private.link_optimizer_state(self._zero_optimizer, self._stage)
        for name, parameter in self._trainable_parameters().items():
            for key in keys:
                if key == "step":
                    yield f"{name}.{key}", flat_state[key].clone()
                else:
                    yield f"{name}.{key}", safe_get_full_optimizer_state(parameter, key)

    def load_optimizer_state(self, saved: Mapping[str, Tensor]) -> None:
        """Restores what `optimizer_state` yielded under any engine.

        A partition has one step count for all its parameters. So a parameter that `saved` lacks gets moments of zero,
        but the step count of the others.
        """
        keys = {name.rpartition(".")[2] for name in saved}
        if not keys:
            return
        step = max((float(saved[name]) for name in saved if name.endswith(".step")), default=0.0)
        self._create_empty_state(keys, step)
        for name, parameter in self._trainable_parameters().items():
            for key in keys - {"step"}:
                if f"{name}.{key}" in saved:
                    self._load_moment(parameter, key, saved[f"{name}.{key}"])

    def _create_empty_state(self, keys: set[str], step: float) -> None:
        """Gives each partition its step count and moments of zero. The optimizer has no state before its first step."""
        for partition in deepspeed_private.flat_partitions(self._zero_optimizer, self._stage):
            state = {}
            for key in keys:
                if key == "step":
                    state[key] = torch.tensor(step, device=partition.device)
                else:
                    state[key] = torch.zeros_like(partition)
            self._torch_optimizer.state[partition] = state
        deepspeed_private.link_optimizer_state(self._zero_optimizer, self._stage)

    def _load_moment(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None:
        """Copies this rank's part of a parameter's whole moment, such as `exp_avg`, into the flat optimizer state."""
        if self._stage < _WEIGHT_SHARDING_STAGE:
            safe_set_full_optimizer_state(parameter, whole, key)
            return
        # Under ZeRO-3, `safe_set_full_optimizer_state` fails if the number of ranks does not divide the tensor's size.
        # So the shard is cut here, and padded as DeepSpeed pads the last ranks' shards.
        shard_size = self._local_shard(parameter).numel()
        start = self.ranks.rank * shard_size
        shard = whole.flatten()[start : start + shard_size]
        safe_set_local_optimizer_state(parameter, F.pad(shard, (0, shard_size - len(shard))), key)
