"""Measures memory: how much a device has, how much is free or in use, and how much a forward pass holds on to.

For any device other than an NVIDIA GPU, the figures are those of the host's memory.
"""

import logging
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil
import torch
from torch import Tensor

from accel_asr.engine import launcher

logger = logging.getLogger(__name__)

_CGROUP = Path("/sys/fs/cgroup")  # where Linux gives a container's memory limit


def free_bytes(device: torch.device) -> int:
    """Returns the bytes that this rank can still allocate. The ranks of a machine divide its host memory evenly."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the driver counts the unused blocks in torch's cache as taken
        free, _total = torch.cuda.mem_get_info(device)
        return free
    return free_host_bytes() // launcher.local_world_size()


def free_host_bytes() -> int:
    """Returns the bytes of host memory that all ranks of this machine together can still allocate."""
    free = psutil.virtual_memory().available
    free_in_container = _read_free_container_bytes()
    return free if free_in_container is None else min(free, free_in_container)


def _read_free_container_bytes() -> int | None:
    """Returns the bytes left below the container's memory limit, or None if there is no container or no limit."""
    limit = _read_container_limit()
    if limit is None:
        return None
    try:
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    except OSError as error:
        logger.debug("Cannot read the memory that the container uses: %s", error)
        return None
    return limit - int(usage["anon"])  # cached files count as free, since the kernel can drop them


def _read_container_limit() -> int | None:
    try:
        return int((_CGROUP / "memory.max").read_text())  # with no limit, the file holds "max"
    except (OSError, ValueError) as error:
        logger.debug("Found no memory limit of a container: %s", error)
        return None


def total_bytes(device: torch.device) -> int:
    """Returns the size of the device's memory, in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    return min(total, _read_container_limit() or total)


def used_bytes(device: torch.device) -> int:
    """Returns the bytes that this rank uses: on a GPU the peak since `reset_peak`, and elsewhere what it holds now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss


def reset_peak(device: torch.device) -> int:
    """Starts a new measurement of a GPU's peak, and returns the bytes that this rank holds now."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    return used_bytes(device)


def activation_bytes(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """Calls `forward`, and returns the bytes that autograd would save for the backward pass, less the `weights`.

    The real peak of the pass is higher, since it also makes temporary tensors.
    """
    counted = weakref.WeakSet(weight.untyped_storage() for weight in weights)
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        if storage not in counted:
            counted.add(storage)
            total += storage.nbytes()

    # No backward pass follows, so nothing is really saved, and the second hook, which would unpack it, is never called.
    with torch.autograd.graph.saved_tensors_hooks(count, torch.as_tensor):
        forward()
    return total
