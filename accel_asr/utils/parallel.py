"""Work on a corpus in several processes, and the life of any process that serves the trainer."""

import gc
import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from accel_asr.engine import launcher
from accel_asr.errors import RunError

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}

_MOST_PROCESSES = 32
_FEW_ITEMS = 2

T = TypeVar("T")
R = TypeVar("R")

_work: Callable[[Any], Any]  # in a worker


def serve_the_trainer(worker: int = 0) -> None:
    """A signal to the process group must not kill a worker before the trainer has saved. The trainer's death must."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # a collection would write to every object that it shares with the trainer, and so copy them all
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    serve_the_trainer()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # how the pool ends the others when one has died


def _do(item: Any) -> Any:
    return _work(item)


def parallel_map(work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """In order, with few items in flight. Workers are forked, so only items and results need to be picklable."""
    iterator, processes = iter(items), min(launcher.machine_cores(), _MOST_PROCESSES)
    first = list(itertools.islice(iterator, _FEW_ITEMS + 1))
    if len(first) <= _FEW_ITEMS or processes == 1:
        yield from map(work, itertools.chain(first, iterator))
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work,))
    pending: deque[Future[R]] = deque()
    try:
        for item in itertools.chain(first, iterator):
            pending.append(pool.submit(_do, item))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor:
        raise RunError("A process that reads the data died, most often for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def chunk_ranges(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
