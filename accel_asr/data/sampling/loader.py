"""Loaders, and the life of their worker processes."""

import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import connection
from operator import itemgetter

import torch
from rich.filesize import decimal
from torch.utils.data import DataLoader

from accel_asr.data.sampling import transport
from accel_asr.data.sampling.batches import Batch, Batches
from accel_asr.data.sampling.plan import BatchPlan, MicroBatch
from accel_asr.errors import RunError
from accel_asr.job import DataSection
from accel_asr.utils.parallel import STOP_SIGNALS, serve_the_trainer

_MOST_WORKERS = 8
_MOST_PREFETCHED = 4  # micro-batches for each worker
_PREFETCH_BYTES = 2_000_000_000  # for all workers of a rank
_DYING_SECONDS = 5.0  # a busy machine is slow to take a large process apart
# From Python 3.14 on, a server starts workers by default. They would outlive a killed trainer, and import torch anew.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class _Sampler:
    """Has neither `batch_size` nor `set_epoch`: Accelerate would drop batches for one and override the other."""

    def __init__(self, plan: Callable[[], Iterable[MicroBatch]]) -> None:
        self.plan = plan

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        return ([micro_batch] for micro_batch in self.plan())


def worker_count(settings: DataSection, device: torch.device, cores: int) -> int:
    """On a CPU a worker would take a core from the model, which needs it more."""
    if settings.workers != "auto":
        return settings.workers
    return 0 if device.type == "cpu" else max(1, min(cores - 1, _MOST_WORKERS))


def largest_batch_bytes(plan: BatchPlan, sample_rate: int) -> int:
    return int(plan.most_padded_seconds * sample_rate) * torch.float32.itemsize


def _prefetch_factor(workers: int, batch_bytes: int) -> int:
    """Micro-batches that fill a large GPU hold hundreds of megabytes of audio, so fewer of them are read ahead."""
    return max(1, min(_MOST_PREFETCHED, _PREFETCH_BYTES // max(workers * batch_bytes, 1)))


def shared_memory_warning(workers: int, batch_bytes: int) -> str | None:
    free = transport.free_shared_memory()
    if not workers or free >= workers * batch_bytes + transport.RESERVED_BYTES:
        return None
    effect = "use pipes" if transport.has_room_for_locks(workers) else "cannot start, and the trainer decodes the audio"
    return (
        f"/dev/shm has only {decimal(int(free))} free, so loader workers {effect}, which is slower. "
        "Docker gives it more with --shm-size=8g or --ipc=host."
    )


def _pack_only_batch(batches: list[Batch]) -> transport.Parcel:
    return transport.pack(batches[0])


def build_loader(
    batches: Batches,
    plan: Callable[[], Iterable[MicroBatch]],
    workers: int,
    device: torch.device,
    batch_bytes: int = 0,
) -> DataLoader[Batch]:
    """`batch_bytes` is about the size of the largest micro-batch, if that is known."""
    workers = workers if transport.has_room_for_locks(workers) else 0
    return DataLoader(
        batches,
        batch_sampler=_Sampler(plan),
        collate_fn=_pack_only_batch if workers else itemgetter(0),
        num_workers=workers,
        multiprocessing_context=_START_METHOD if workers else None,
        prefetch_factor=_prefetch_factor(workers, batch_bytes) if workers else None,
        pin_memory=device.type == "cuda",
        worker_init_fn=serve_the_trainer,
        generator=torch.Generator(),  # or each iter() would draw from the global generator
    )


@contextmanager
def iterating(loader: Iterable[Batch]) -> Iterator[Iterator[Batch]]:
    """Iterate over a loader, and end its workers afterwards: they ignore the SIGTERM that Python sends at exit."""
    workers: list[multiprocessing.process.BaseProcess] = []
    is_watching = True

    def name_a_death(*_: object) -> None:
        if is_watching and (codes := [worker.exitcode for worker in workers if worker.exitcode]):
            raise RunError(
                f"A process that decodes audio died (exit code {codes[0]}), most often for lack of memory. "
                "Lower data.workers; a run continues from its last checkpoint."
            ) from None

    def batches(stack: ExitStack) -> Generator[Batch, None, None]:
        others = set(multiprocessing.active_children())
        # Workers inherit the blocked signals, which covers them until they have set their own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            iterator = iter(loader)
            first = next(iterator, None)  # a prepared loader starts its workers only now
        finally:
            workers.extend(set(multiprocessing.active_children()) - others)
            # torch's own handler raises a bare error wherever the program is, also in the midst of handling one.
            # Only the main thread may set a handler. On any other, the loader finds a death when it next waits.
            if workers and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, name_a_death))
            stack.callback(_end, workers)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if first is not None:
            yield first
            yield from iterator

    with ExitStack() as stack, closing(batches(stack)) as stream:
        try:
            yield stream
        except (RuntimeError, OSError, EOFError):
            # A worker's death shows as one of these too, now and then before the system has reported it.
            ended = connection.wait([worker.sentinel for worker in workers], _DYING_SECONDS if workers else 0)
            for worker in workers:
                worker.join(None if worker.sentinel in ended else 0)
            name_a_death()
            raise
        finally:
            is_watching = False


def _end(workers: list[multiprocessing.process.BaseProcess]) -> None:
    for worker in workers:
        worker.kill()
        worker.join()
