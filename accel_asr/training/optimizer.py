"""The optimizer, and the learning rate as a pure function of the step."""

import math

import torch
from torch import nn

from accel_asr.job import OptimSection

_TRI_STAGE_FLOOR = 0.01


def build_optimizer(model: nn.Module, settings: OptimSection) -> torch.optim.Optimizer:
    """The optimizer of the trainable parameters. Biases and norms get no weight decay."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in trainable if p.ndim < 2], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if settings.name == "sgd":
        # FSDP cannot run the fused SGD.
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum, foreach=True)
    adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return adam(groups, lr=settings.lr, betas=(settings.betas[0], settings.betas[1]), eps=settings.eps, fused=True)


def moments(settings: OptimSection) -> int:
    """How many tensors of its own size the optimizer keeps for each parameter."""
    return int(settings.momentum > 0) if settings.name == "sgd" else 2


def warmup_length(settings: OptimSection, total_steps: int) -> int:
    return min(total_steps // 10, 10_000) if settings.warmup_steps == "auto" else settings.warmup_steps


def learning_rate(settings: OptimSection, step: float, total_steps: int) -> float:
    """The rate of step number `step`, counted from 1. It peaks on the warm-up's last step; no step gets zero."""
    warmup = warmup_length(settings, total_steps)
    if step <= warmup:
        floor = _TRI_STAGE_FLOOR if settings.schedule == "tri-stage" else 0.0
        return settings.lr * (floor + (1 - floor) * step / warmup)
    done = min(max(step - 1 - warmup, 0) / max(total_steps - warmup, 1), 1.0)
    match settings.schedule:
        case "cosine":
            return settings.lr * (1 + math.cos(math.pi * done)) / 2
        case "linear":
            return settings.lr * (1 - done)
        case "inverse-sqrt":
            return settings.lr * math.sqrt(max(warmup, 1) / step)
        case "tri-stage":
            hold_end = max(warmup, total_steps / 2)
            return settings.lr * _TRI_STAGE_FLOOR ** (max(step - hold_end, 0) / max(total_steps - hold_end, 1))
        case "constant":
            return settings.lr
