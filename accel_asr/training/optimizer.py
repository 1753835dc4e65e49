"""Builds the optimizer from the job's [optim] section. The learning rate's schedule is in `lr_schedule.py`."""

import torch
from torch import nn

from accel_asr.job import OptimSection


def build_optimizer(model: nn.Module, settings: OptimSection) -> torch.optim.Optimizer:
    """Returns an optimizer for the trainable parameters. Biases and norms get no weight decay."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trainable if parameter.ndim >= 2]
    biases_and_norms = [parameter for parameter in trainable if parameter.ndim < 2]
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": biases_and_norms, "weight_decay": 0.0},
    ]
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
