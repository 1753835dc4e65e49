"""Loaders, and the life of their worker processes."""

import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import connection
from operator import itemgetter

import torch
from torch.utils.data import DataLoader

from accel_asr.data.batches import Batch, Batches
from accel_asr.data.parallel import STOP_SIGNALS, serve_the_trainer
from accel_asr.data.plan import MicroBatch
from accel_asr.errors import RunError
from accel_asr.job import DataSection

_MOST_WORKERS = 8
_DYING_SECONDS = 5.0  # a busy machine is slow to take a large process apart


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


def build_loader(
    batches: Batches, plan: Callable[[], Iterable[MicroBatch]], workers: int, device: torch.device
) -> DataLoader[Batch]:
    return DataLoader(
        batches,
        batch_sampler=_Sampler(plan),
        collate_fn=itemgetter(0),
        num_workers=workers,
        prefetch_factor=4 if workers else None,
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
                f"A process that decodes audio died (exit code {codes[0]}), most often for lack of memory or of room "
                "in /dev/shm. Lower data.workers; a run continues from its last checkpoint."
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
            if workers:
                # torch's own handler raises a bare error wherever the program is, also in the midst of handling one.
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
