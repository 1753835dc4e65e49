"""Builds the `DataLoader` that loads micro-batches, and starts, watches and ends its worker processes.

A micro-batch is the utterances of one forward pass on one rank, and a plan lists the micro-batches in order.

Get a loader from `build_loader`, and always read it inside `with iterating(loader)`.
"""

import logging
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from operator import itemgetter

import torch
from rich.filesize import decimal
from torch.utils.data import DataLoader

from accel_asr.data.sampling import transport
from accel_asr.data.sampling.batches import Batch, Batches
from accel_asr.data.sampling.plan import BatchPlan, MicroBatch
from accel_asr.errors import RunError
from accel_asr.job import DataSection
from accel_asr.utils.parallel import STOP_SIGNALS, set_up_worker_process

logger = logging.getLogger(__name__)

_MAX_AUTO_WORKERS = 8  # a rule of thumb. A number in `data.workers` is not limited by it.
_MAX_PREFETCH_FACTOR = 4  # micro-batches that each worker loads ahead
_MAX_PREFETCH_BYTES = 2_000_000_000  # for all workers of a rank together
_WORKER_EXIT_SECONDS = 5.0  # how long a killed worker may take to exit. A busy machine is slow to free a large process.
# From Python 3.14 on, the default on Linux is "forkserver". Its workers would outlive a killed trainer, and would each
# import torch again.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def worker_count(settings: DataSection, device: torch.device, cores: int) -> int:
    """Returns the number of loader workers for a rank that has `cores` CPU cores."""
    if settings.workers != "auto":
        return settings.workers
    if device.type == "cpu":
        return 0  # a worker would take a core from the model, which needs it more
    return max(1, min(cores - 1, _MAX_AUTO_WORKERS))  # one core is left for the trainer itself


def largest_batch_bytes(plan: BatchPlan, sample_rate: int) -> int:
    """Returns the size of the padded audio of the plan's largest micro-batch."""
    return int(plan.max_padded_seconds * sample_rate) * torch.float32.itemsize


def shared_memory_warning(workers: int, batch_bytes: int) -> str | None:
    """Returns a warning if shared memory cannot hold one micro-batch of `batch_bytes` for each worker."""
    free_bytes = transport.free_shared_memory()
    if not workers or free_bytes >= workers * batch_bytes + transport.RESERVED_BYTES:
        return None
    effect = "use pipes" if transport.has_room_for_locks(workers) else "cannot start, and the trainer decodes the audio"
    return (
        f"/dev/shm has only {decimal(int(free_bytes))} free, so loader workers {effect}, which is slower. "
        "Docker gives it more with --shm-size=8g or --ipc=host."
    )


def build_loader(
    batches: Batches,
    plan: Callable[[], Iterable[MicroBatch]],
    workers: int,
    device: torch.device,
    batch_bytes: int = 0,
) -> DataLoader[Batch]:
    """Returns a loader that yields `batches[micro_batch]` for each micro-batch of `plan()`, in order.

    `plan` is called each time that iteration starts. `batch_bytes` is about the size of the largest micro-batch, or 0
    if that is not known.
    """
    if workers and not transport.has_room_for_locks(workers):
        logger.debug("Loading without workers, because shared memory has no room for the locks of %d", workers)
        workers = 0
    return DataLoader(
        batches,
        batch_sampler=_PlanSampler(plan),
        # Each item of `batches` is already collated, so the list of one item only needs to be unwrapped.
        collate_fn=_pickle_only_item if workers else itemgetter(0),
        num_workers=workers,
        multiprocessing_context=_START_METHOD if workers else None,
        prefetch_factor=_choose_prefetch_factor(workers, batch_bytes) if workers else None,
        pin_memory=device.type == "cuda",
        worker_init_fn=set_up_worker_process,
        generator=torch.Generator(),  # without its own, each iter() would draw from the global generator
    )


class _PlanSampler:
    """A batch sampler whose every batch is a list of one item, a whole `MicroBatch`.

    It must have neither `batch_size` nor `set_epoch`. Accelerate would drop batches if it had the first, and would
    override the epoch if it had the second.
    """

    def __init__(self, plan: Callable[[], Iterable[MicroBatch]]) -> None:
        self._plan = plan

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        return ([micro_batch] for micro_batch in self._plan())


def _pickle_only_item(items: list[Batch]) -> transport.PickledBatch:
    return transport.pickle_batch(items[0])


def _choose_prefetch_factor(workers: int, batch_bytes: int) -> int:
    """Returns how many micro-batches each worker loads ahead.

    A micro-batch that fills a large GPU holds hundreds of megabytes of audio, so fewer of those are loaded ahead.
    """
    affordable = _MAX_PREFETCH_BYTES // max(workers * batch_bytes, 1)
    return max(1, min(_MAX_PREFETCH_FACTOR, affordable))


@contextmanager
def iterating(loader: Iterable[Batch]) -> Iterator[Iterator[Batch]]:
    """Gives an iterator over the loader, and kills the loader's workers when the block ends.

    The workers must be killed because they ignore the SIGTERM that Python sends them at exit. If one dies while the
    block runs, a `RunError` says so.
    """
    workers = _WorkerProcesses()
    with ExitStack() as cleanup, closing(workers.iterate(loader, cleanup)) as batches:
        try:
            yield batches
        except (RuntimeError, OSError, EOFError):
            # A worker's death can also surface as one of these, at times before the system has reported the death.
            workers.wait_for_an_exit()
            workers.raise_if_any_died()
            raise
        finally:
            workers.stop_watching()


class _WorkerProcesses:
    """The worker processes of one pass over a loader. They are the children that appear when the pass starts."""

    def __init__(self) -> None:
        self._processes: list[BaseProcess] = []
        self._is_watching = True

    def iterate(self, loader: Iterable[Batch], cleanup: ExitStack) -> Generator[Batch, None, None]:
        """Yields the loader's batches. Once the workers have started, closing `cleanup` kills them."""
        earlier_children = set(multiprocessing.active_children())
        # Workers inherit the blocked stop signals, so none can kill them before they have set their own handlers.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            batches = iter(loader)
            first_batch = next(batches, None)  # a loader that Accelerate has prepared starts its workers only here
        finally:
            self._processes.extend(set(multiprocessing.active_children()) - earlier_children)
            self._replace_sigchld_handler(cleanup)
            cleanup.callback(self._kill)
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        if first_batch is not None:
            yield first_batch
            yield from batches

    def _replace_sigchld_handler(self, cleanup: ExitStack) -> None:
        """Reports a worker's death with a `RunError`, until `cleanup` is closed.

        The system sends SIGCHLD when a worker exits. torch's own handler for it raises a bare error wherever the
        program is, even in the cleanup after an earlier error.

        Only the main thread may set a handler. On any other thread, the loader notices a death when it next waits for
        a batch.
        """
        if self._processes and threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGCHLD, lambda number, frame: self.raise_if_any_died())
            cleanup.callback(signal.signal, signal.SIGCHLD, previous_handler)

    def wait_for_an_exit(self) -> None:
        """Gives a worker that is dying a few seconds to exit, and collects the exit codes."""
        if not self._processes:
            return
        exited = connection.wait([process.sentinel for process in self._processes], _WORKER_EXIT_SECONDS)
        # Wait for the code of each worker that is known to have ended. The others are only polled, as they may live on.
        for process in self._processes:
            process.join(timeout=None if process.sentinel in exited else 0)

    def raise_if_any_died(self) -> None:
        if not self._is_watching:
            return
        for process in self._processes:
            if process.exitcode:
                raise RunError(
                    f"A process that decodes audio died (exit code {process.exitcode}), most often for lack of memory. "
                    "Lower data.workers. A run can resume from its last checkpoint."
                ) from None

    def stop_watching(self) -> None:
        """Stops reporting deaths, so that killing the workers on purpose raises no error."""
        self._is_watching = False

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
