"""The processes of a run, and the messages that they exchange on the host."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.utils import patch_environment

from accel_asr.engine import devices, launcher
from accel_asr.errors import RunError, disk_error, import_extra

# One rank may index or download for hours while the others wait. Stalls in training are caught by `Watch`.
_TIMEOUT = timedelta(hours=48)

T = TypeVar("T")


class Ranks:
    """Messages travel over a gloo group of their own, so they never wait for the device, nor make it wait."""

    def __init__(self, device: str = "auto") -> None:
        """`device` is a value of `train.device`."""
        self.request = launcher.request()
        device_type = devices.choose_device_type(device)
        devices.require_a_gpu_for_each_rank(device_type)
        self.on_cpu = device_type == "cpu"
        state = self._join()
        self.rank: int = state.process_index
        self.world_size: int = state.num_processes
        self.device: torch.device = state.device
        if self.world_size != self.request.world_size:
            raise RunError(f"The launcher asked for {self.request.world_size} ranks, but {self.world_size} joined.")
        self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.world_size > 1 else None

    def _join(self) -> PartialState:
        """With no GPU, each engine needs its own way to get real ranks. Without it they would all be rank 0."""
        if self.on_cpu:
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Accelerate imports DeepSpeed under other engines too
        if self.request.engine == "deepspeed":
            deepspeed = import_extra("deepspeed", "deepspeed")
            if self.on_cpu:  # it would spend over a minute compiling a transport that works on one machine only
                deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
                # With `cpu=True`, Accelerate would start DDP. Without it, it would take any GPU that it finds.
                with patch_environment(accelerate_torch_device="cpu"):
                    return PartialState(timeout=_TIMEOUT, backend="gloo")
            return PartialState(timeout=_TIMEOUT)
        state = PartialState(cpu=self.on_cpu, timeout=_TIMEOUT)
        if self.request.engine == "fsdp" and self.on_cpu:
            state.distributed_type = DistributedType.MULTI_GPU  # Accelerate turns only GPU types into FSDP
        return state

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self._group is not None:
            dist.all_gather_object(values, value, self._group)
        return values

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each number over the ranks. Cheap enough for every step."""
        if self._group is None:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def on_main(self, work: Callable[[], T]) -> T:
        """Do the work on the main process only. Every rank gets its result, or its error."""
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except RunError as error:
                outcome[0] = error
            except OSError as error:
                outcome[0] = disk_error(error)
        if self._group is not None:
            dist.broadcast_object_list(outcome, 0, self._group)
        if isinstance(outcome[0], RunError):
            raise outcome[0]
        return outcome[0]

    def barrier(self) -> None:
        self.all_reduce_max([0])

    def close(self) -> None:
        """Let this process join again, for another engine."""
        PartialState._reset_state()
