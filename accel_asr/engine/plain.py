"""One process and DDP, where each rank holds the whole model. The sharded engines build on this."""

import functools
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from accelerate.utils import DataLoaderConfiguration, GradientAccumulationPlugin
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accel_asr.engine import launcher
from accel_asr.engine.devices import HALF_TYPES, fastest_precision
from accel_asr.engine.half_weights import HalfWeights
from accel_asr.engine.kernels import choose_kernels, make_repeatable
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import RunError, UserError
from accel_asr.job import OptimSection, TrainSection

NamedTensors = Iterator[tuple[str, Tensor]]
LossScale = tuple[float, int]  # the scale, and the steps since it changed

_CLIP_EPSILON = 1e-6  # as in torch's `clip_grad_norm_`
_STARTED = {DistributedType.FSDP: "fsdp", DistributedType.DEEPSPEED: "deepspeed"}


class Engine:
    """Weights are fp32 under every engine, and half precision is autocast, so that all give the same result."""

    sharded: ClassVar[bool] = False
    module: nn.Module  # the family's own model
    model: nn.Module  # the prepared one, which the loop calls
    optimizer: Any
    compiler: Any
    _half_weights: HalfWeights | None = None
    compiles = replays = False  # set before `prepare`: whether blocks are compiled, and replayed as CUDA graphs

    def __init__(self, ranks: Ranks, train: TrainSection, optim: OptimSection, accumulate: int) -> None:
        self.ranks, self.device, self.train, self.optim = ranks, ranks.device, train, optim
        self.name = ranks.request.engine
        self.accumulate = accumulate
        self.precision = self._choose_precision()
        self._refuse_conflict("gradient_accumulation_steps", self._launchers_accumulation(), accumulate)
        self.accelerator = Accelerator(
            # The loop reads a whole step ahead, so the loader's end must not close a window.
            gradient_accumulation_plugin=GradientAccumulationPlugin(accumulate, sync_with_dataloader=False),
            dataloader_config=DataLoaderConfiguration(non_blocking=self.device.type == "cuda"),
            **self._accelerator_options(),
        )
        choose_kernels(self.device, train.tf32)
        make_repeatable(self.device)
        started = _STARTED.get(self.accelerator.distributed_type, "ddp" if ranks.world_size > 1 else "single")
        if started != self.name:
            raise RunError(f"The launcher asked for {self.name}, but {started} started.")

    def _accelerator_options(self) -> dict[str, Any]:
        return {"cpu": self.ranks.on_cpu, "mixed_precision": "no" if self.precision == "fp32" else self.precision}

    def _launchers_precision(self) -> str | None:
        return launcher.precision()

    def _launchers_accumulation(self) -> int | None:
        """1 is what `accelerate config` writes when nobody chose, so it counts as unset."""
        value = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
        return int(value) if value.isdigit() and value != "1" else None

    def _refuse_conflict(self, name: str, theirs: object, ours: object) -> None:
        job_key = {"gradient_accumulation_steps": "train.accumulate", "gradient_clipping": "optim.clip_norm"}
        if theirs is not None and theirs != ours:
            raise UserError(
                f"The launch configuration has {name} = {theirs}, but the job's "
                f"{job_key.get(name, 'train.precision')} is {ours}. Set it in the job only."
            )

    def _choose_precision(self) -> str:
        theirs = self._launchers_precision()
        if self.train.precision != "auto":
            self._refuse_conflict("mixed_precision", theirs, self.train.precision)
            return self.train.precision
        return theirs or fastest_precision(self.device)

    @property
    def description(self) -> str:
        return self.name

    def autocast(self) -> AbstractContextManager[Any]:
        """Its cache would keep a whole half-precision copy of a sharded model."""
        half = HALF_TYPES.get(self.precision)
        return torch.autocast(self.device.type, half, enabled=half is not None, cache_enabled=not self.sharded)

    @property
    def frozen_type(self) -> torch.dtype | None:
        """What frozen matrices may be held in. The sharded engines take one type for all tensors."""
        return None if self.sharded else HALF_TYPES.get(self.precision)

    def enable_compiling(self, cuda_graphs: bool) -> None:
        """Makes `prepare` compile the model's repeated blocks. With `cuda_graphs`, they run as CUDA graphs too."""
        self.compiles = True
        self.replays = cuda_graphs

    @property
    def compiles_blocks(self) -> bool:
        return self.compiles

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.replays

    def place(self, model: nn.Module) -> None:
        """Called before the optimizer is built."""
        model.to(self.device)

    def prepare(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, blocks: Sequence[nn.Module], skips_parameters: bool
    ) -> None:
        self.module = model
        if self.compiles:
            from accel_asr.engine.compiling import Compiler  # slow to load

            self.compiler = Compiler(model, blocks, self.device, self.replays)
        self._checkpoint_blocks(blocks)
        # Compiled code casts by itself. Sharding and gradient checkpointing save memory, which the copies would take.
        if self.precision in HALF_TYPES and not (self.compiles or self.sharded or self.train.gradient_checkpointing):
            self._half_weights = HalfWeights(model, self.device.type, HALF_TYPES[self.precision])
        self._configure(model, blocks, skips_parameters)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)

    @contextmanager
    def checkpointing_blocks(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """For a pass before `prepare`. The blocks are left as they were."""
        forwards = [vars(block).get("forward") for block in blocks]
        try:
            self._checkpoint_blocks(blocks)
            yield
        finally:
            for block, forward in zip(blocks, forwards, strict=True):
                vars(block).pop("forward", None)
                vars(block).update({"forward": forward} if forward else {})

    def _checkpoint_blocks(self, blocks: Sequence[nn.Module]) -> None:
        if self.train.gradient_checkpointing:
            if not blocks:
                raise UserError("train.gradient_checkpointing has no effect: the family names no repeated blocks.")
            for block in blocks:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def _configure(self, model: nn.Module, blocks: Sequence[nn.Module], skips_parameters: bool) -> None:
        if self.precision == "fp16" and self.accelerator.scaler is None:
            # On a CPU Accelerate would silently run fp32.
            self.accelerator.scaler, self.accelerator.native_amp = torch.amp.GradScaler(self.device.type), True
        # DDP compares the strides of a convolution's dimensions of size 1, which mean nothing.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate always passes it
        stored = model.state_dict().keys()
        self.accelerator.ddp_handler = DistributedDataParallelKwargs(
            # Otherwise DDP reorders its buckets after a start's first step. That changes the order in which three
            # or more ranks add, so a resumed run would differ in the last bit.
            find_unused_parameters=skips_parameters or (self.ranks.on_cpu and self.ranks.world_size > 2),
            broadcast_buffers=any(name in stored for name, _ in model.named_buffers()),
            gradient_as_bucket_view=True,
        )

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def step_weights(self) -> AbstractContextManager[None]:
        """Around a step's forward and backward passes, which then share one half-precision copy of the weights."""
        return self._half_weights.step(self.accumulate) if self._half_weights else nullcontext()

    def finish_step(self) -> Tensor | float:
        """Unscale, clip and step. Returns the gradient's norm; if that is not finite, all ranks skipped the step."""
        optimizer = self.optimizer.optimizer
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if parameters[0].is_cuda and optimizer.defaults["fused"]:
            norm: Tensor | float = self._step_on_the_device(optimizer, parameters)
        else:
            norm = self._step_on_the_host()
        self.clear_gradients()
        return norm

    def _step_on_the_device(self, optimizer: Any, parameters: Sequence[nn.Parameter]) -> Tensor:
        """A fused optimizer divides the gradients by `grad_scale`, and changes nothing where `found_inf` is 1."""
        self.accelerator.unscale_gradients()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = self._whole(torch.nn.utils.get_total_norm(gradients))
        optimizer.found_inf = norm.isfinite().logical_not().float()
        if self.optim.clip_norm:
            optimizer.grad_scale = ((norm + _CLIP_EPSILON) / self.optim.clip_norm).clamp_min(1)
        optimizer.step()
        if (scaler := self.accelerator.scaler) is not None:
            scaler.update()
        return norm

    def _step_on_the_host(self) -> float:
        """For weights in host memory, where reading the norm costs nothing, and for SGD, which is not fused."""
        norm = self.accelerator.clip_grad_norm_(self.module.parameters(), self.optim.clip_norm or math.inf)
        value = float(self._whole(norm))
        if math.isfinite(value):
            self.optimizer.step()
        elif (scaler := self.accelerator.scaler) is not None:
            scaler.update()
        return value

    def next_loss_scale(self) -> Tensor | float:
        """0 where the loss is not scaled. Unlike `loss_scale`, this does not wait for the device."""
        scaler = self.accelerator.scaler
        return 0.0 if scaler is None else scaler.scale(torch.ones((), device=self.device))

    def clear_gradients(self) -> None:
        if not (self.replays and self.accumulate > 1):
            self.optimizer.zero_grad()
            return
        # A first gradient would stay in a graph's memory, which the window's next micro-batch overwrites.
        for parameter in self.module.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.optimizer.zero_grad(set_to_none=False)

    @property
    def shares(self) -> tuple[float, float, float]:
        """How much of the weights, of the gradients and of the optimizer's state lies on this rank's device."""
        # DDP keeps its buckets while the window's first micro-batches gather gradients beside them.
        return 1.0, 2.0 if self.name == "ddp" and self.accumulate > 1 else 1.0, 1.0

    @property
    def loss_scale(self) -> LossScale | None:
        if self.accelerator.scaler is None:
            return None
        state = self.accelerator.scaler.state_dict()
        return state["scale"], state["_growth_tracker"]

    def restore_loss_scale(self, saved: LossScale) -> None:
        if (scaler := self.accelerator.scaler) is not None:
            scaler.load_state_dict({**scaler.state_dict(), "scale": saved[0], "_growth_tracker": saved[1]})

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def _share_of(self, whole: Tensor, parameter: Tensor) -> Tensor:
        return whole.to(parameter.device, parameter.dtype, copy=True)

    def weights(self, names: Sequence[str]) -> NamedTensors:
        """Whole tensors, one at a time. Under a sharded engine, all ranks must run through this together."""
        tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return ((name, self._whole(tensors[name])) for name in names)

    def optimizer_state(self) -> NamedTensors:
        """Like `weights`, with names such as `ctc.weight.exp_avg`."""
        for name, parameter in self.module.named_parameters():
            for key, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                if value is not None:
                    yield f"{name}.{key}", self._whole(value)

    def load_optimizer_state(self, saved: Mapping[str, Tensor]) -> None:
        """Parameters that `saved` lacks start afresh."""
        parameters = dict(self.module.named_parameters())
        for full_name in saved:
            name, _, key = full_name.rpartition(".")
            parameter, value = parameters[name], saved[full_name]
            state = self.optimizer.state[parameter]
            state[key] = value.to(parameter.device, copy=True) if key == "step" else self._share_of(value, parameter)

    def _held(self, tensor: Tensor) -> Tensor:
        return tensor

    @property
    def parameter_bytes(self) -> int:
        """Held by this rank."""
        return sum(self._held(parameter).nbytes for parameter in self.module.parameters())

    @property
    def optimizer_bytes(self) -> int:
        """Held by this rank, once a step was taken."""
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return sum(self._held(value).nbytes for value in values if isinstance(value, Tensor))

    @contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """The model for validation. It never talks to other ranks, so each may decode as long as it needs."""
        self._share_statistics()
        try:
            yield self.module.eval()
        finally:
            self.module.train()

    def _share_statistics(self) -> None:
        """Each rank has running statistics of its own. The main one's are saved, so they are the ones to score."""
        if self.ranks.world_size > 1:
            for module in self.module.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    if name not in module._non_persistent_buffers_set:
                        torch.distributed.broadcast(buffer, 0)

    def release(self) -> None:
        """Free the memory of the model and the optimizer."""
        for name in ("module", "model", "optimizer", "compiler", "_inner", "_half_weights"):
            vars(self).pop(name, None)
        self.accelerator.free_memory()

    def close(self) -> None:
        """Let this process start another engine."""
        self.release()
        self.accelerator.state._reset_state()
        self.accelerator.gradient_state._reset_state()
