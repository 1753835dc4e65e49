"""Keeps Python's garbage collector and the C library's memory allocator from slowing down training steps."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of glibc's `mallopt`, as numbered in <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

# oneDNN has a cache of generated kernels, and torch has another in front of it. Each holds 1,024 by default.
_KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_CACHED_KERNELS = 128


def limit_kernel_caches() -> None:
    """Keeps only about one step's CPU kernels. It has an effect only before the process's first convolution.

    Each shape needs kernels of its own, and a micro-batch's shape seldom comes again soon. Old kernels only fragment
    the heap, until searching it takes a quarter of a small model's step.
    """
    for variable in _KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(variable, str(_CACHED_KERNELS))


def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory for later allocations. With another C library, this does nothing.

    By default glibc gives each large tensor's memory back to the kernel, and the next step faults in every page again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)  # serve large blocks from the heap too, not from mappings of their own
        mallopt(_M_TRIM_THRESHOLD, -1)  # never shrink the heap


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Hides all objects that exist so far from the garbage collector, until the block ends.

    A full collection would otherwise walk every object of every library, and stall one rank while all the others wait.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turns the garbage collector off until the block ends. A collection that falls due inside it runs afterwards."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
