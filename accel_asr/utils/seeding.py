"""Randomness that follows the position in the run, so that no generator's state is ever saved."""

import random
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """What a seed is for. The numbers are part of the checkpoint format: a resumed run draws from them."""

    WEIGHTS = 0
    PLAN = 1
    COLLATE = 2
    FORWARD = 3
    FIT = 4
    VALIDATE = 5
    ORDER = 6
    MIX = 7
    TRIAL = 8


def generator(seed: int, stream: Stream, epoch: int = 0, index: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, epoch, index])


def seed_everything(
    seed: int, stream: Stream, epoch: int = 0, index: int = 0, device: torch.device | None = None
) -> None:
    """Seed Python, NumPy, torch's CPU generator and that of `device`."""
    words = np.random.SeedSequence([seed, stream, epoch, index]).generate_state(4).tolist()
    random.seed(words[0])
    np.random.seed(words[1])
    # torch.manual_seed would visit every back end, at a cost that shows in a small model's step.
    torch.default_generator.manual_seed(words[2])
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(words[3])
