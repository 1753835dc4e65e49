"""Derives random seeds from the job's seed (the `seed` setting of a run) and the position in the run.

Whatever is random is seeded afresh from four numbers: the job's seed, what the randomness is for, the epoch, and an
index such as that of the micro-batch. So a resumed run draws the same numbers as an unbroken one, and no checkpoint
needs to hold a generator's state.
"""

import random
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """What a seed is for. Each purpose gets random numbers that are independent of the others'.

    The values must not change, because a resumed run has to draw what it would have drawn before.
    """

    WEIGHTS = 0  # the initial weights
    PLAN = 1  # grouping a pool of rows, which is a portion of an epoch, into batches
    COLLATE = 2  # loading, augmenting and collating a micro-batch
    FORWARD = 3  # dropout and masking in a training step
    FIT = 4  # choosing the rows that are inspected before training, for feature statistics or language detection
    VALIDATE = 5  # validation and decoding
    ORDER = 6  # shuffling the order of the data
    MIX = 7  # choosing each epoch's rows from a manifest whose weight, such as 0.5, is not a whole number
    DRY_RUN = 8  # the forward and backward passes on noise that test the setup before training
    EFFECTS = 9  # the rooms, noises and telephone lines of a micro-batch
    ROOMS = 10  # the shapes of the simulated rooms


def generator(seed: int, stream: Stream, epoch: int = 0, index: int = 0) -> np.random.Generator:
    """Returns a new NumPy generator that depends only on the arguments."""
    return np.random.default_rng([seed, stream, epoch, index])


def seed_everything(
    seed: int, stream: Stream, epoch: int = 0, index: int = 0, device: torch.device | None = None
) -> None:
    """Seeds the global generators of Python, of NumPy, of torch on the CPU, and of torch on `device`."""
    sequence = np.random.SeedSequence([seed, stream, epoch, index])
    python_seed, numpy_seed, cpu_seed, device_seed = sequence.generate_state(4).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    # torch.manual_seed would visit every back end, at a cost that shows in the step time of a small model.
    torch.default_generator.manual_seed(cpu_seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(device_seed)
