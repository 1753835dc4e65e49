"""Sending a micro-batch from a loader worker to the trainer: through shared memory, or else through the pipe.

torch would pickle a micro-batch on a thread of the worker's queue. If that fails, as it does when /dev/shm is full, the
micro-batch is lost and the trainer waits for ever. So the worker pickles it here, where an error reaches the trainer.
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
from torch.utils._pytree import tree_leaves

from accel_asr.data.sampling.batches import Batch

RESERVED_BYTES = 32_000_000  # of shared memory, for NCCL and for the locks of other loaders

_SHARED_MEMORY = Path("/dev/shm")
_LOCKS_OF_A_LOADER, _LOCKS_OF_A_WORKER = 16, 4  # at most; each takes a page


@dataclass(frozen=True)
class Parcel:
    """A pickled micro-batch. It arrives in the trainer as the `Batch` itself."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


def free_shared_memory() -> float:
    """Only Linux limits it by the size of a file system."""
    if sys.platform != "linux":
        return math.inf
    return shutil.disk_usage(_SHARED_MEMORY).free if os.access(_SHARED_MEMORY, os.W_OK) else 0


def has_room_for_locks(workers: int) -> bool:
    """The queues of a loader need shared memory for their locks, even if the micro-batches go through pipes."""
    return free_shared_memory() >= mmap.PAGESIZE * (_LOCKS_OF_A_LOADER + _LOCKS_OF_A_WORKER * workers)


def pack(batch: Batch) -> Parcel:
    tensors = [leaf for leaf in tree_leaves((batch.inputs, batch.loss_inputs)) if isinstance(leaf, Tensor)]
    if _move_to_shared_memory(tensors):
        return Parcel(bytes(ForkingPickler.dumps(batch)))
    return Parcel(pickle.dumps(batch))


def _move_to_shared_memory(tensors: list[Tensor]) -> bool:
    if sum(tensor.untyped_storage().nbytes() for tensor in tensors) + RESERVED_BYTES > free_shared_memory():
        return False
    try:
        for tensor in tensors:
            tensor.share_memory_()
    except RuntimeError:  # another worker took the room first
        return False
    return True
