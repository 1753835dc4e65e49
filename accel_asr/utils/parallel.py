"""Spreads work over forked processes, and sets up worker processes so that they live and die with their parent."""

import gc
import itertools
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from accel_asr.errors import RunError

logger = logging.getLogger(__name__)

# The signals that ask the trainer to save a checkpoint and stop.
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}

_MAX_PROCESSES = 32
_MAX_SERIAL_ITEMS = 2  # so few items are not worth starting a pool for
_PENDING_ITEMS_PER_PROCESS = 2  # one to work on and one in waiting, so that no process is idle
_PARENT_POLL_SECONDS = 0.2

Item = TypeVar("Item")
Result = TypeVar("Result")

# The function that a pool worker applies to its items. It is set only in the workers, which inherit it through the
# fork. Passing it to `pool.submit` instead would pickle it.
_worker_function: Callable[[Any], Any]


def machine_cores() -> int:
    """Returns the number of CPU cores that this process is allowed to run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def set_up_worker_process(worker_id: int = 0) -> None:
    """Makes the calling worker process ignore stop signals, and exit when its parent does.

    A terminal or a scheduler signals the whole process group, and that must not kill a worker before the trainer has
    saved. `worker_id` is unused: a DataLoader passes it to its `worker_init_fn`.
    """
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    # A forked worker shares its parent's memory until it writes to it. A garbage collection writes to every object, and
    # so would copy all that memory. Freezing exempts the existing objects from collections.
    gc.freeze()
    threading.Thread(target=_exit_when_parent_dies, args=(os.getppid(),), daemon=True).start()


def _exit_when_parent_dies(parent_pid: int) -> None:
    while os.getppid() == parent_pid:  # when the parent dies, another process adopts this one
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(0)


def _init_pool_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    set_up_worker_process()
    # When a worker has died, the pool ends the others with SIGTERM. So unlike a DataLoader's, they must not ignore it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """Yields `function(item)` for each item in order, computed by a pool of processes.

    Only a few items are in flight at a time, so `items` may be a long stream. The workers are forked, so the items and
    the results must be picklable, but `function` need not be.
    """
    iterator = iter(items)
    processes = min(machine_cores(), _MAX_PROCESSES)
    # `items` may have no length, so read just enough of it to tell whether there are more than `_MAX_SERIAL_ITEMS`.
    first_items = list(itertools.islice(iterator, _MAX_SERIAL_ITEMS + 1))
    all_items = itertools.chain(first_items, iterator)
    if len(first_items) <= _MAX_SERIAL_ITEMS or processes == 1:
        yield from map(function, all_items)
        return

    logger.debug("Starting a pool of %d processes.", processes)
    pool = ProcessPoolExecutor(
        processes, multiprocessing.get_context("fork"), initializer=_init_pool_worker, initargs=(function,)
    )
    pending: deque[Future[Result]] = deque()
    try:
        for item in all_items:
            pending.append(pool.submit(_call_worker_function, item))
            if len(pending) > _PENDING_ITEMS_PER_PROCESS * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor:
        raise RunError("A process that reads the data died, most often for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def chunk_ranges(count: int, size: int) -> list[range]:
    """Splits `range(count)` into consecutive ranges of `size` indices. The last may be shorter."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
