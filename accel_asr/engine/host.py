"""Keeps Python's garbage collector and the C library's memory allocator from slowing down training steps."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of glibc's `mallopt`, as numbered in <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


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
