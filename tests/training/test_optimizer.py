import pytest
import torch
from torch.optim import lr_scheduler

from accel_asr.job import OptimSection
from accel_asr.training.lr_schedule import learning_rate
from accel_asr.training.optimizer import build_optimizer


def rates(schedule, warmup=10, total=100):
    settings = OptimSection(lr=1.0, schedule=schedule, warmup_steps=warmup)
    return [learning_rate(settings, step, total) for step in range(1, total + 1)]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "inverse-sqrt", "tri-stage", "constant"])
def test_rate_rises_to_its_peak_then_never_again(schedule):
    found = rates(schedule)
    assert found[:10] == sorted(set(found[:10])) and found[9] == 1
    assert found[9:] == sorted(found[9:], reverse=True) and min(found) > 0


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 90)),
        ("linear", lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0, 90)),
    ],
)
def test_decay_matches_torch(schedule, make):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = make(optimizer)
    for rate in rates(schedule)[10:]:
        assert rate == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_landmarks_of_the_other_schedules():
    assert rates("inverse-sqrt")[39] == 0.5
    assert rates("tri-stage")[49] == 1 and rates("tri-stage")[-1] == pytest.approx(0.01)
    assert rates("constant", warmup=0) == [1] * 100
    assert rates("cosine", warmup="auto") == rates("cosine", warmup=10)


def test_optimizer_is_fused_and_decays_only_matrices():
    layer = torch.nn.Linear(2, 2)
    groups = build_optimizer(layer, OptimSection(weight_decay=0.3)).param_groups
    assert [(group["params"][0].ndim, group["weight_decay"], group["fused"]) for group in groups] == [
        (2, 0.3, True),
        (1, 0.0, True),
    ]
