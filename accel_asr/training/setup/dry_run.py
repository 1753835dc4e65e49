"""Helpers for dry-run forward and backward passes on noise. Such passes do not change the model.

The memory probe and the compiler's warm-up use them before the first step.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.plan import slowest_speed
from accel_asr.data.sampling.shapes import PaddedShapes
from accel_asr.data.sampling.worst_case import WorstCaseBatch
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.utils import torch_private
from accel_asr.utils.seeding import Stream, seed_everything

_NOISE_STD = 0.01
_BLOCK_NUMBER = re.compile(r"\.\d+\.")  # as in "encoder.layers.3.attention"


def noise_inputs(
    batch: WorstCaseBatch, job: Job, family: Family, device: torch.device, shapes: PaddedShapes | None
) -> Inputs:
    """Returns the model's inputs for a worst-case micro-batch, with noise in place of its audio.

    The noise is as long as speed perturbation can make the audio, provided that the model accepts that length.
    """
    slowed_seconds = batch.seconds / slowest_speed(job.augment.active_speeds)
    # The slowed length is capped at the model's limit, but the noise is never shorter than the original audio.
    seconds = max(min(slowed_seconds, family.most_seconds), batch.seconds)
    if family.problem(batch.longest_transcript, seconds):  # the model could not train on the slowed utterance
        seconds = batch.seconds
    seed_everything(job.seed, Stream.DRY_RUN, device=device)
    noise = np.random.normal(0, _NOISE_STD, round(seconds * family.sample_rate)).astype(np.float32)
    inputs = family.collate_largest(batch.utterances, [noise.copy() for _ in range(batch.rows)])
    if shapes is not None:
        inputs = shapes.pad(family, inputs, len(noise), batch.rows)
    return torch_private.map_tensors(lambda tensor: tensor.to(device), inputs)


@contextmanager
def temporary_buffers(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Replaces the model's buffers by copies on the device, so that a pass cannot change its running statistics."""
    originals = [(module, dict(torch_private.buffer_table(module))) for module in model.modules()]
    try:
        for module, buffers in originals:
            copies = {name: buffer.to(device, copy=True) for name, buffer in buffers.items() if buffer is not None}
            torch_private.buffer_table(module).update(copies)
        yield
    finally:
        for module, buffers in originals:
            torch_private.buffer_table(module).update(buffers)


@contextmanager
def stand_in_weights(model: nn.Module, device: torch.device) -> Iterator[int]:
    """Lets the model run on the device while only one of its repeated blocks takes up memory there.

    All blocks share a copy of the first block's weights, and each gradient is dropped as soon as it is computed.
    The activations have their real size, so they can be measured even for a model that fits only when it is sharded.

    Yields the size of the copies in bytes. The model gets its own weights back at the end.
    """
    originals = {name: (parameter, parameter.data) for name, parameter in model.named_parameters()}
    copies: dict[object, Tensor] = {}
    hooks = []
    try:
        for name, (parameter, data) in originals.items():
            role = (_BLOCK_NUMBER.sub(".", name), data.shape, data.dtype)  # the same for this parameter in every block
            if role not in copies:
                copies[role] = data.to(device, copy=True)
            parameter.data = copies[role]
            if parameter.requires_grad:
                hooks.append(parameter.register_post_accumulate_grad_hook(_drop_gradient))
        with temporary_buffers(model, device):
            yield sum(tensor.nbytes for tensor in copies.values())
    finally:
        for hook in hooks:
            hook.remove()
        for parameter, data in originals.values():
            parameter.data = data


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None
