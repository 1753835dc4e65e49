"""Sends a loaded micro-batch from a loader worker to the trainer: through shared memory, or else through a pipe.

Left to itself, torch pickles a worker's result on a background thread of the worker's queue. If that fails, as it does
when /dev/shm is full, the result is lost and the trainer waits for ever. So the worker pickles it here, on its main
thread, from where an error reaches the trainer.
"""

import math
import mmap
import os
import pickle
import shutil
import sys
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

from torch import Tensor

from accel_asr.data.sampling.batches import Batch
from accel_asr.utils import torch_private

RESERVED_BYTES = 32_000_000  # this much shared memory is left free for NCCL and for the locks of other loaders

_SHARED_MEMORY = Path("/dev/shm")
# Upper bounds on the number of locks in a loader's queues. Each lock takes one page of shared memory.
_MAX_LOCKS_PER_LOADER = 16
_MAX_LOCKS_PER_WORKER = 4


@dataclass(frozen=True)
class PickledBatch:
    """A `Batch` that is already pickled. Unpickling this wrapper gives the `Batch` itself, as the trainer expects."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


def free_shared_memory() -> float:
    """Returns the free bytes of shared memory. Only Linux limits it by a file system, so elsewhere it is infinite."""
    if sys.platform != "linux":
        return math.inf
    if not os.access(_SHARED_MEMORY, os.W_OK):
        return 0
    return shutil.disk_usage(_SHARED_MEMORY).free


def has_room_for_locks(workers: int) -> bool:
    """Returns whether workers can start at all. Their queues need shared memory even if batches go through pipes."""
    locks = _MAX_LOCKS_PER_LOADER + _MAX_LOCKS_PER_WORKER * workers
    return free_shared_memory() >= locks * mmap.PAGESIZE


def pickle_batch(batch: Batch) -> PickledBatch:
    """Pickles a batch. If its tensors fit in shared memory, the pickle only refers to them; otherwise it holds them."""
    tensors = torch_private.find_tensors(batch.tensor_fields)
    if _move_to_shared_memory(tensors):
        # torch has taught ForkingPickler to write a handle for a tensor in shared memory.
        return PickledBatch(bytes(ForkingPickler.dumps(batch)))
    return PickledBatch(pickle.dumps(batch))


def _move_to_shared_memory(tensors: list[Tensor]) -> bool:
    """Moves the tensors to shared memory, and returns whether there was room for all of them."""
    needed_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    if needed_bytes + RESERVED_BYTES > free_shared_memory():
        return False
    try:
        for tensor in tensors:
            tensor.share_memory_()
    except RuntimeError:  # another worker took the room first
        return False
    return True
