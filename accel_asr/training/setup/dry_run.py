"""Passes that leave no trace: on noise in place of speech, and without touching the model's own tensors."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.plan import slowest_speed
from accel_asr.data.sampling.shapes import PaddedShapes
from accel_asr.data.sampling.worst_case import WorstCaseBatch
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.utils.seeding import Stream, seed_everything


def inputs_of(
    case: WorstCaseBatch, job: Job, family: Family, device: torch.device, shapes: PaddedShapes | None
) -> Inputs:
    """At the slowest speed that the model takes."""
    seconds = max(min(case.seconds / slowest_speed(job.augment.active_speeds), family.most_seconds), case.seconds)
    if family.problem(case.longest_transcript, seconds):
        seconds = case.seconds
    seed_everything(job.seed, Stream.TRIAL, device=device)
    noise = np.random.normal(0, 0.01, round(seconds * family.sample_rate)).astype(np.float32)
    inputs = family.collate_largest(case.utterances, [noise.copy() for _ in range(case.rows)])
    if shapes is not None:
        inputs = shapes.pad(family, inputs, len(noise), case.rows)
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)


@contextmanager
def spare_buffers(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Running statistics go to copies."""
    own = [(module, dict(module._buffers)) for module in model.modules()]
    try:
        for module, buffers in own:
            module._buffers.update(
                {name: one.to(device, copy=True) for name, one in buffers.items() if one is not None}
            )
        yield
    finally:
        for module, buffers in own:
            module._buffers.update(buffers)


@contextmanager
def stand_in_weights(model: nn.Module, device: torch.device, types: Mapping[str, torch.dtype]) -> Iterator[int]:
    """Puts the model on the device in the room of one block, and yields the bytes that this took.

    All blocks share the first one's values, and each gradient is dropped as it comes. So a model that only fits when
    it is sharded has its activations measured before any engine holds it.
    """
    own = {name: (parameter, parameter.data) for name, parameter in model.named_parameters()}
    shared: dict[object, Tensor] = {}
    hooks = []
    try:
        for name, (parameter, data) in own.items():
            key = re.sub(r"\.\d+\.", ".", name), data.shape, types.get(name, data.dtype)
            if key not in shared:
                shared[key] = data.to(device, key[2], copy=True)
            parameter.data = shared[key]
            if parameter.requires_grad:
                hooks.append(parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None)))
        with spare_buffers(model, device):
            yield sum(tensor.nbytes for tensor in shared.values())
    finally:
        for hook in hooks:
            hook.remove()
        for parameter, data in own.values():
            parameter.data = data
