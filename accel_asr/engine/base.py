"""The engine for one process and for DDP, where each rank holds the whole model. It is also the other engines' base.

An engine puts a model and its optimizer on the ranks, takes the optimizer steps, and reads and restores their state.
The training loop uses every engine through this one interface. A *block* is one of a model's repeated parts, such as an
encoder layer. Blocks are the units of compiling, of gradient checkpointing and of sharding. The *job* is the user's
TOML file of settings. The *launcher* is `accelerate launch` or `torchrun`, and must not contradict the job.
"""

import functools
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from accelerate.utils import DataLoaderConfiguration, GradientAccumulationPlugin
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accel_asr.engine import accelerate_private, compiling, launcher
from accel_asr.engine.amd_linear import speed_up_linear_layers
from accel_asr.engine.devices import HALF_TYPES, fastest_precision
from accel_asr.engine.half_weights import HalfWeights
from accel_asr.engine.kernels import choose_kernels, make_repeatable
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import RunError, UserError
from accel_asr.job import OptimSection, TrainSection
from accel_asr.utils import torch_private

logger = logging.getLogger(__name__)

NamedTensors = Iterator[tuple[str, Tensor]]
LossScale = tuple[float, int]  # fp16's loss scale, and the number of steps since it last changed

_CLIP_EPSILON = 1e-6  # added to the gradient norm before clipping, as torch's `clip_grad_norm_` does


class MemoryFractions(NamedTuple):
    """How much of each part of the training state lies on one rank's device. 1.0 is one whole copy of that part."""

    weights: float
    gradients: float
    optimizer: float


class Engine:
    """Trains on one process or with DDP.

    Under every engine the weights are fp32 and half precision is autocast, so all engines give the same result.

    The caller sets an engine up in this order: `enable_compiling` if wanted, `place`, building the optimizer, and
    `prepare`. Each step then runs its passes inside `sharing_half_weights`, and ends with `finish_step`.
    """

    sharded: ClassVar[bool] = False  # whether this is FSDP or ZeRO, which split the training state between the ranks
    # The attributes through which an engine holds the memory of the model and the optimizer.
    _RELEASED_ATTRIBUTES: ClassVar[tuple[str, ...]] = ("module", "model", "optimizer", "compiler", "_half_weights")

    # `prepare` sets these, and `release` deletes them.
    module: nn.Module  # the model as it was built, without a wrapper
    model: nn.Module  # the model as Accelerate has wrapped it, which the training loop calls
    optimizer: Any  # Accelerate's wrapper of the optimizer
    compiler: compiling.Compiler  # only after `enable_compiling`
    _half_weights: HalfWeights | None = None

    def __init__(self, ranks: Ranks, train: TrainSection, optim: OptimSection, accumulate: int, cpu_bf16: bool) -> None:
        """`accumulate` is the number of micro-batches that each rank runs in one optimizer step.

        `cpu_bf16` says whether `train.precision = "auto"` means bf16 on a CPU.
        """
        self.ranks = ranks
        self.device = ranks.device
        self.name = ranks.request.engine  # single, ddp, fsdp or deepspeed
        self.accumulate = accumulate
        self._train = train
        self._optim = optim
        self._compiles_blocks = False
        self._uses_cuda_graphs = False
        self.precision = self._choose_precision(cpu_bf16)  # fp32, bf16 or fp16
        launcher.require_same_as_job("gradient_accumulation_steps", self._read_launcher_accumulation(), accumulate)
        self.accelerator = Accelerator(
            # The training loop fetches all of a step's micro-batches before it runs them. The loader thus reaches its
            # end too soon, and that must not make Accelerate end the step early.
            gradient_accumulation_plugin=GradientAccumulationPlugin(accumulate, sync_with_dataloader=False),
            dataloader_config=DataLoaderConfiguration(non_blocking=self.device.type == "cuda"),
            **self._accelerator_options(),
        )
        choose_kernels(self.device, train.tf32)
        make_repeatable(self.device)
        started = self._detect_started_engine()
        if started != self.name:
            raise RunError(f"The launcher asked for {self.name}, but {started} started.")
        logger.debug("Started the engine %s on %s, in %s.", self.description, self.device, self.precision)

    def _accelerator_options(self) -> dict[str, Any]:
        """Returns the arguments of `Accelerator` that differ between the engines."""
        return {"cpu": self.ranks.on_cpu, "mixed_precision": "no" if self.precision == "fp32" else self.precision}

    def _read_launcher_precision(self) -> str | None:
        return launcher.read_precision()

    def _read_launcher_accumulation(self) -> int | None:
        return launcher.read_accumulation()

    def _choose_precision(self, cpu_bf16: bool) -> str:
        """Returns the job's precision. For `auto`, it returns the launcher's, or else the device's fastest."""
        launcher_precision = self._read_launcher_precision()
        if self._train.precision == "auto":
            return launcher_precision or fastest_precision(self.device, cpu_bf16)
        launcher.require_same_as_job("mixed_precision", launcher_precision, self._train.precision)
        return self._train.precision

    def _detect_started_engine(self) -> str:
        """Returns the name of the engine that Accelerate has really set up."""
        if self.accelerator.distributed_type == DistributedType.FSDP:
            return "fsdp"
        if self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            return "deepspeed"
        return "ddp" if self.ranks.world_size > 1 else "single"

    # Facts about the engine

    @property
    def description(self) -> str:
        """The engine's name for the user, with any details, as in "deepspeed ZeRO-3 with offload"."""
        return self.name

    @property
    def frozen_dtype(self) -> torch.dtype | None:
        """The half-precision dtype in which frozen matrices may be held, or None if they must stay in fp32."""
        if self.sharded:  # FSDP and ZeRO need one dtype for all tensors
            return None
        return HALF_TYPES.get(self.precision)

    @property
    def compiles_blocks(self) -> bool:
        return self._compiles_blocks

    @property
    def uses_cuda_graphs(self) -> bool:
        return self._uses_cuda_graphs

    @property
    def memory_fractions(self) -> MemoryFractions:
        """How much of the weights, of the gradients and of the optimizer state lies on this rank's device."""
        # While a step's first micro-batches accumulate gradients, DDP keeps its buckets beside them, as a second copy.
        gradients = 2.0 if self.name == "ddp" and self.accumulate > 1 else 1.0
        return MemoryFractions(weights=1.0, gradients=gradients, optimizer=1.0)

    @property
    def parameter_bytes(self) -> int:
        """The bytes of parameters that this rank holds."""
        return sum(self._local_shard(parameter).nbytes for parameter in self.module.parameters())

    @property
    def optimizer_bytes(self) -> int:
        """The bytes of optimizer state that this rank holds. There is none before the first step."""
        values = [value for state in self._stepped_optimizer.state.values() for value in state.values()]
        return sum(self._local_shard(value).nbytes for value in values if isinstance(value, Tensor))

    @property
    def _stepped_optimizer(self) -> Any:
        """The optimizer whose `state` holds this rank's moments."""
        return self.optimizer

    # Setting up the model

    def enable_compiling(self, cuda_graphs: bool) -> None:
        """Makes `prepare` compile the model's blocks. With `cuda_graphs`, they also run as CUDA graphs."""
        self._compiles_blocks = True
        self._uses_cuda_graphs = cuda_graphs

    def place(self, model: nn.Module) -> None:
        """Moves the model to the device. Call this before the optimizer is built."""
        model.to(self.device)

    def prepare(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, blocks: Sequence[nn.Module], skips_parameters: bool
    ) -> None:
        """Readies the model and the optimizer for training, and keeps them as `model` and `optimizer`.

        `skips_parameters` says that some passes leave trainable parameters unused, as LayerDrop does.
        """
        self.module = model
        if self.compiles_blocks:
            self.compiler = compiling.Compiler(model, blocks, self.device, self.uses_cuda_graphs)
        self._apply_gradient_checkpointing(blocks)
        if self._should_copy_weights_to_half():
            logger.debug("The weights are cast to %s once for each step.", self.precision)
            self._half_weights = HalfWeights(model, self.device.type, HALF_TYPES[self.precision])
        elif not self.compiles_blocks:
            speed_up_linear_layers(model, self.device)
        self._configure_wrapping(model, blocks, skips_parameters)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)

    def _should_copy_weights_to_half(self) -> bool:
        """Returns whether a step casts the weights once, with `HalfWeights`, instead of leaving that to autocast."""
        if self.precision not in HALF_TYPES:
            return False
        if self.compiles_blocks:  # compiled code does its own casts
            return False
        # Sharding and gradient checkpointing are there to save memory, which the copies would take up again.
        return not (self.sharded or self._train.gradient_checkpointing)

    @contextmanager
    def checkpointing_blocks(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Applies the job's gradient checkpointing to a pass that runs before `prepare`, and then undoes it."""
        # Checkpointing sets `forward` on the instance, and so hides the class's method. Removing that attribute undoes
        # it. A rare block already has a `forward` on its instance, and gets that one back.
        instance_forwards = [vars(block).get("forward") for block in blocks]
        try:
            self._apply_gradient_checkpointing(blocks)
            yield
        finally:
            for block, forward in zip(blocks, instance_forwards, strict=True):
                vars(block).pop("forward", None)
                if forward:
                    vars(block)["forward"] = forward

    def _apply_gradient_checkpointing(self, blocks: Sequence[nn.Module]) -> None:
        """Makes each block recompute its activations in the backward pass, if the job asks for that."""
        if not self._train.gradient_checkpointing:
            return
        if not blocks:
            raise UserError("train.gradient_checkpointing has no effect: the family names no repeated blocks.")
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def _configure_wrapping(self, model: nn.Module, blocks: Sequence[nn.Module], skips_parameters: bool) -> None:
        """Sets the options with which Accelerate is about to wrap the model and the optimizer."""
        if self.precision == "fp16" and self.accelerator.scaler is None:
            # On a CPU, Accelerate sets up neither loss scaling nor autocast for fp16, and would silently run in fp32.
            self.accelerator.scaler = torch.amp.GradScaler(self.device.type)
            self.accelerator.native_amp = True
        # A false alarm: the strides differ only in a convolution's dimensions of size 1, where a stride has no effect.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate always passes it
        # Unless it looks for unused parameters, DDP reorders its buckets after a process's first step. That changes the
        # order in which three or more ranks add their gradients, so a resumed run would differ in the last bit. With
        # two ranks the order cannot matter, and on a GPU equal bits are not promised.
        needs_fixed_buckets = self.ranks.on_cpu and self.ranks.world_size > 2
        # Persistent buffers, such as batch normalisation's statistics, are the ones that the ranks must agree on.
        saved_names = model.state_dict().keys()
        has_persistent_buffers = any(name in saved_names for name, _ in model.named_buffers())
        self.accelerator.ddp_handler = DistributedDataParallelKwargs(
            find_unused_parameters=skips_parameters or needs_fixed_buckets,
            broadcast_buffers=has_persistent_buffers,
            gradient_as_bucket_view=True,
        )

    # Taking a step

    def autocast(self) -> AbstractContextManager[Any]:
        """Returns the autocast context for the engine's precision. In fp32 it does nothing."""
        dtype = HALF_TYPES.get(self.precision)
        # Autocast's cache would keep a whole half-precision copy of a sharded model.
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=not self.sharded)

    def set_learning_rate(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]

    def sharing_half_weights(self) -> AbstractContextManager[None]:
        """Returns the context for a step's passes, within which they share one half-precision copy of the weights."""
        if self._half_weights is None:
            return nullcontext()
        return self._half_weights.step(self.accumulate)

    def finish_step(self) -> Tensor | float:
        """Unscales and clips the gradients, steps the optimizer, and clears the gradients.

        Returns the gradient norm before clipping. If that is not finite, all ranks have skipped the step.
        """
        optimizer = self.optimizer.optimizer  # torch's own, inside Accelerate's wrapper
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norm: Tensor | float
        if parameters[0].is_cuda and optimizer.defaults["fused"]:
            norm = self._step_without_waiting(optimizer, parameters)
        else:
            norm = self._step_after_reading_norm()
        self.clear_gradients()
        return norm

    def _step_without_waiting(self, optimizer: Any, parameters: Sequence[nn.Parameter]) -> Tensor:
        """Steps a fused optimizer without making the host wait for the GPU. Returns the norm as a tensor on the GPU.

        Clipping, and skipping a step whose gradients are not finite, both happen inside the optimizer's kernel.
        """
        self.accelerator.unscale_gradients()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = self._gather(torch.nn.utils.get_total_norm(gradients))
        # A fused optimizer changes nothing if `found_inf` is 1. It also divides the gradients by `grad_scale`, so a
        # scale of norm / clip_norm clips them. The scale is at least 1, so that small gradients stay as they are.
        optimizer.found_inf = norm.isfinite().logical_not().float()
        if self._optim.clip_norm:
            optimizer.grad_scale = ((norm + _CLIP_EPSILON) / self._optim.clip_norm).clamp_min(1)
        optimizer.step()
        if self.accelerator.scaler is not None:
            self.accelerator.scaler.update()
        return norm

    def _step_after_reading_norm(self) -> float:
        """Reads the gradient norm on the host, steps the optimizer if it is finite, and returns it.

        This is used for weights in host memory, where reading the norm costs nothing, and for SGD, which is not fused.
        """
        max_norm = self._optim.clip_norm or math.inf
        norm = float(self._gather(self.accelerator.clip_grad_norm_(self.module.parameters(), max_norm)))
        if math.isfinite(norm):
            self.optimizer.step()  # Accelerate's wrapper also updates the loss scale
        elif self.accelerator.scaler is not None:  # the step is skipped, but an overflow must still lower the scale
            self.accelerator.scaler.update()
        return norm

    def clear_gradients(self) -> None:
        """Drops the gradients, or fills them with zeros where CUDA graphs need them to stay allocated."""
        accumulates_with_graphs = self.uses_cuda_graphs and self.accumulate > 1
        if not accumulates_with_graphs:
            self.optimizer.zero_grad()
            return
        # A parameter with no gradient would adopt the one in the graph's memory, which the next micro-batch overwrites.
        for parameter in self.module.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.optimizer.zero_grad(set_to_none=False)

    def next_loss_scale(self) -> Tensor | float:
        """Returns the next step's loss scale, or 0 if there is none. Unlike `loss_scale`, it never waits for a GPU.

        The training loop asks after every step, to tell a harmless fp16 overflow from a step that has really failed.
        """
        scaler = self.accelerator.scaler
        if scaler is None:
            return 0.0
        return scaler.scale(torch.ones((), device=self.device))  # `get_scale` would read the value on the host

    # Reading and restoring the training state

    @property
    def loss_scale(self) -> LossScale | None:
        """The state of fp16's loss scaling, for a checkpoint. It is None in the other precisions."""
        scaler = self.accelerator.scaler
        return None if scaler is None else torch_private.read_grad_scaler(scaler)

    def restore_loss_scale(self, saved: LossScale) -> None:
        """Goes on from a saved `loss_scale`. In a precision other than fp16, this does nothing."""
        if self.accelerator.scaler is not None:
            torch_private.restore_grad_scaler(self.accelerator.scaler, *saved)

    def weights(self, names: Sequence[str]) -> NamedTensors:
        """Yields each of the named parameters and buffers, unsharded and one at a time.

        Under a sharded engine, all ranks must iterate over the result together.
        """
        tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return ((name, self._gather(tensors[name])) for name in names)

    def optimizer_state(self) -> NamedTensors:
        """Yields the optimizer's tensors, unsharded and one at a time, under names such as `ctc.weight.exp_avg`.

        Under a sharded engine, all ranks must iterate over the result together.
        """
        for name, parameter in self.module.named_parameters():
            for key, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                if value is not None:
                    yield f"{name}.{key}", self._gather(value)

    def load_optimizer_state(self, saved: Mapping[str, Tensor]) -> None:
        """Restores what `optimizer_state` yielded under any engine. Parameters that `saved` lacks start afresh."""
        parameters = dict(self.module.named_parameters())
        for full_name in saved:
            name, _, key = full_name.rpartition(".")
            parameter = parameters[name]
            value = saved[full_name]
            if key == "step":  # a scalar, which is never sharded and keeps its dtype
                self.optimizer.state[parameter][key] = value.to(parameter.device, copy=True)
            else:
                self.optimizer.state[parameter][key] = self._shard_like(value, parameter)

    @contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """Yields the unsharded model in evaluation mode, for validation. All ranks must enter this together.

        That model never communicates with other ranks, so each rank may decode for as long as it needs.
        """
        self._broadcast_buffers()
        try:
            yield self.module.eval()
        finally:
            self.module.train()

    def _broadcast_buffers(self) -> None:
        """Gives every rank the persistent buffers of rank 0, such as the running statistics of batch normalisation.

        Rank 0's buffers are the ones that a checkpoint holds, so they are the ones that validation should score.
        """
        if self.ranks.world_size == 1:
            return
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if torch_private.is_persistent_buffer(module, name):
                    torch.distributed.broadcast(buffer, 0)

    # Converting between whole tensors and shards. The sharded engines override these.

    def _gather(self, tensor: Tensor) -> Tensor:
        """Returns the whole of a tensor that may be sharded, detached from autograd."""
        return tensor.detach()

    def _shard_like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        """Returns a copy of `whole` with the parameter's device, dtype and sharding."""
        return whole.to(parameter.device, parameter.dtype, copy=True)

    def _local_shard(self, tensor: Tensor) -> Tensor:
        """Returns the part of a tensor that this rank holds."""
        return tensor

    # Shutting down

    def release(self) -> None:
        """Frees the memory of the model and the optimizer."""
        for name in self._RELEASED_ATTRIBUTES:
            vars(self).pop(name, None)
        self.accelerator.free_memory()

    def close(self) -> None:
        """Releases the model, and resets Accelerate so that this process can start another engine."""
        self.release()
        accelerate_private.reset_accelerator_state()
