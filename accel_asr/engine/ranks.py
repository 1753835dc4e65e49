"""Joins the processes of a run, which are called ranks, and passes small messages between them."""

import logging
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.utils import patch_environment

from accel_asr.engine import accelerate_private, devices
from accel_asr.engine.launch_request import read_launch_request
from accel_asr.errors import RunError, disk_error, import_extra

logger = logging.getLogger(__name__)

# One rank may index data or download a model for hours while the others wait. In training, `StopMonitor` notices a
# stalled rank much sooner.
_TIMEOUT = timedelta(hours=48)

T = TypeVar("T")
R = TypeVar("R")


class Ranks:
    """This process's place among the ranks, its device, and the collective operations on Python values.

    All ranks must call a collective operation together. The messages travel on the host, over a gloo group of their
    own, so they never wait for a GPU and never make it wait. With a single process, nothing is sent.
    """

    def __init__(self, device: str = "auto") -> None:
        """Waits until all ranks have joined. `device` is a value of the job's `train.device`."""
        self.request = read_launch_request()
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
        logger.debug("This process is rank %d of %d, on %s.", self.rank, self.world_size, self.device)

    def _join(self) -> PartialState:
        """Starts the process group through Accelerate, and returns Accelerate's record of it.

        On a CPU, each engine (DDP, FSDP or DeepSpeed) needs a workaround of its own. Without it, every process would
        take itself for rank 0.
        """
        if self.on_cpu:
            # This tells DeepSpeed its device. Every engine needs it, since Accelerate imports DeepSpeed under them all.
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        if self.request.engine == "deepspeed":
            return self._join_for_deepspeed()
        state = PartialState(cpu=self.on_cpu, timeout=_TIMEOUT)
        if self.request.engine == "fsdp" and self.on_cpu:
            state.distributed_type = DistributedType.MULTI_GPU  # Accelerate turns only its GPU types into FSDP
        return state

    def _join_for_deepspeed(self) -> PartialState:
        import_extra("deepspeed", "deepspeed")  # if it is not installed, this tells the user how to install it
        if not self.on_cpu:
            return PartialState(timeout=_TIMEOUT)
        from accel_asr.engine import deepspeed_private

        deepspeed_private.disable_shared_memory_transport()
        # With `cpu=True`, Accelerate would start DDP. With no device named, it would take any GPU that it finds.
        with patch_environment(accelerate_torch_device="cpu"):
            return PartialState(timeout=_TIMEOUT, backend="gloo")

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only rank that writes files and prints."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Returns the value of every rank, in the order of the ranks. The value must be picklable."""
        values: list[Any] = [value] * self.world_size
        if self._group is not None:
            dist.all_gather_object(values, value, self._group)
        return values

    def first_truthy(self, value: T | None) -> T | None:
        """Returns the value of the lowest rank whose value is not empty, or None if there is no such rank.

        With this, all ranks can report an error message that only some of them have.
        """
        for rank_value in self.all_gather(value):
            if rank_value:
                return rank_value
        return None

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        """Returns the element-wise maximum of the ranks' lists. This is cheap enough to call in every step."""
        if self._group is None:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def on_main(self, work: Callable[[], T]) -> T:
        """Calls `work` on rank 0 only, and returns its result on every rank.

        All ranks must call this. If `work` raises a `RunError` or an `OSError`, every rank raises that as a `RunError`.
        """
        outcome = _call_and_catch(work) if self.is_main else None
        if self._group is not None:
            message = [outcome]
            dist.broadcast_object_list(message, 0, self._group)  # from rank 0
            outcome = message[0]
        if isinstance(outcome, RunError):
            raise outcome
        return cast(T, outcome)

    def share_work(self, work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
        """Gives each rank a part of the items, and returns all results in order. `work` returns one for each item."""
        parts = self.all_gather(work(items[self.rank :: self.world_size]))
        return [parts[index % self.world_size][index // self.world_size] for index in range(len(items))]

    def barrier(self) -> None:
        """Waits until all ranks have called this."""
        self.all_reduce_max([0])

    def close(self) -> None:
        """Resets Accelerate, so that this process can join again, possibly with another device or engine."""
        accelerate_private.reset_process_state()


def _call_and_catch(work: Callable[[], T]) -> T | RunError:
    """Returns the result of `work`, or else the error that the user should see, so that either can be broadcast."""
    try:
        return work()
    except RunError as error:
        return error
    except OSError as error:
        run_error = disk_error(error)
        run_error.__cause__ = error  # so that --verbose shows the original traceback
        return run_error
