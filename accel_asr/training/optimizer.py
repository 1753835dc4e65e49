"""Builds the optimizer from the job's [optim] section. The learning rate's schedule is in `lr_schedule.py`."""

from collections.abc import Mapping

import torch
from torch import nn

from accel_asr.errors import UserError
from accel_asr.job import OptimSection
from accel_asr.models.weights import tensors


def match_lr_scales(model: nn.Module, scales: Mapping[str, float]) -> dict[str, float]:
    """Returns the factor on the learning rate of each trainable parameter, by its name. `scales` is `optim.lr_scale`.

    Raises `UserError` for a pattern that matches nothing that is trained.
    """
    factors = {name: 1.0 for name, parameter in model.named_parameters() if parameter.requires_grad}
    for pattern in sorted(scales, key=lambda pattern: (len(pattern), pattern)):  # a longer pattern overwrites
        matched = tensors.select([pattern], model, "optim.lr_scale") & factors.keys()
        if not matched:
            raise UserError(f'optim.lr_scale: "{pattern}" matches only frozen tensors, so it has no effect. Remove it.')
        factors |= dict.fromkeys(matched, scales[pattern])
    return factors


def build_optimizer(model: nn.Module, settings: OptimSection) -> torch.optim.Optimizer:
    """Returns an optimizer for the trainable parameters. Biases and norms get no weight decay.

    Each parameter group has an `lr_scale`, by which the engine multiplies the schedule's learning rate.
    """
    parameters = dict(model.named_parameters())
    factors = match_lr_scales(model, settings.lr_scale)
    groups = []
    for scale in sorted(set(factors.values())):
        scaled = [parameters[name] for name, factor in factors.items() if factor == scale]
        matrices = [parameter for parameter in scaled if parameter.ndim >= 2]
        biases_and_norms = [parameter for parameter in scaled if parameter.ndim < 2]
        groups.append({"params": matrices, "weight_decay": settings.weight_decay, "lr_scale": scale})
        groups.append({"params": biases_and_norms, "weight_decay": 0.0, "lr_scale": scale})
    groups = [group for group in groups if group["params"]]
    # A fused optimizer can skip a non-finite step on the GPU, without making the host wait. So Adam is fused. SGD is
    # not, because FSDP cannot run the fused SGD.
    if settings.name == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum, foreach=True)
    adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return adam(groups, lr=settings.lr, betas=(settings.betas[0], settings.betas[1]), eps=settings.eps, fused=True)


def state_tensors_per_parameter(settings: OptimSection) -> int:
    """Returns how many tensors of a parameter's size the optimizer keeps for it, such as Adam's two moments."""
    if settings.name == "sgd":
        return 1 if settings.momentum > 0 else 0
    return 2
