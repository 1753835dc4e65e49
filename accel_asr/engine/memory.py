"""How much memory there is, and what a pass takes of it."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil
import torch
from torch import Tensor

from accel_asr.engine import launcher

_CONTAINER = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    """The bytes that this rank can still take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes() // launcher.local_ranks()


def free_host_bytes() -> int:
    """The bytes of host memory that the ranks of this machine can still take between them."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        used = dict(map(str.split, (_CONTAINER / "memory.stat").read_text().splitlines()))
        free = min(free, int((_CONTAINER / "memory.max").read_text()) - int(used["anon"]))
    return free


def total(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def used(device: torch.device) -> int:
    """By this rank: a GPU's peak, or else what the process holds now."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def reset_peak(device: torch.device) -> int:
    """Lowers a GPU's peak to what is held now, and returns `used`."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    return used(device)


def activation_bytes(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """The bytes of activations that a forward pass leaves behind. Its real peak is higher."""
    kept: dict[int, torch.UntypedStorage] = {}  # holding them keeps their addresses apart

    def note(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
        forward()
    for weight in weights:
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())
