"""Starts the engine that the launcher asked for (one process, DDP, FSDP or DeepSpeed), and sets torch's threads."""

import logging

import torch

from accel_asr.engine import launcher
from accel_asr.engine.base import Engine
from accel_asr.engine.ranks import Ranks
from accel_asr.job import OptimSection, TrainSection

logger = logging.getLogger(__name__)


def start_engine(ranks: Ranks, train: TrainSection, optim: OptimSection, accumulate: int, cpu_bf16: bool) -> Engine:
    """Returns a new engine. `Engine` describes the arguments."""
    # The sharded engines are imported only when used. Both are slow to load, and DeepSpeed may not be installed.
    if ranks.request.engine == "fsdp":
        from accel_asr.engine.fsdp import FsdpEngine

        return FsdpEngine(ranks, train, optim, accumulate, cpu_bf16)
    if ranks.request.engine == "deepspeed":
        from accel_asr.engine.zero import ZeroEngine

        return ZeroEngine(ranks, train, optim, accumulate, cpu_bf16)
    return Engine(ranks, train, optim, accumulate, cpu_bf16)


def set_threads(settings: TrainSection) -> None:
    """Sets torch's number of CPU threads from `train.threads`.

    `auto` takes the user's OMP_NUM_THREADS, or else this rank's share of the cores. It ignores the single thread that
    launchers default to, since a job should give the same bits with and without a launcher, and the number of threads
    decides the order of sums. A rank on a GPU gets its share too, since its optimizer may be offloaded to the host.
    """
    if settings.threads == "auto":
        threads = launcher.read_user_thread_count() or launcher.local_cores()
    else:
        threads = settings.threads
    logger.debug("torch uses %d CPU threads.", threads)
    torch.set_num_threads(threads)
