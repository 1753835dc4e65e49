import pytest
import torch
from torch.optim import lr_scheduler

from accel_asr.job import OptimSection
from accel_asr.training.lr_schedule import learning_rate
from accel_asr.training.optimizer import build_optimizer
from tests.support import command, refused, tensors, write_job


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


def test_the_longest_matching_pattern_scales_a_tensors_rate(tmp_path):
    sgd = {"optim.name": "sgd", "optim.weight_decay": 0.0, "optim.lr": 0.5, "optim.warmup_steps": 0}
    job = write_job(tmp_path, sgd)
    # The unquoted dots of the first pattern make nested tables.
    scales = "optim.lr_scale={encoder.blocks.1 = 2, 'encoder.*' = 0.25, 'ctc.*' = 0}"
    for name, setting in (("still", "optim.lr=0"), ("plain", "seed=0"), ("scaled", scales)):
        command("train", job, "--set", f"output_dir={name}", "--set", setting, stop_at=1)
    first, plain, scaled = (tensors(tmp_path / name) for name in ("still", "plain", "scaled"))
    for name, factor in [("encoder.blocks.1.norm.bias", 2), ("encoder.blocks.0.attention.output.weight", 0.25)]:
        assert not torch.allclose(plain[name], first[name])
        torch.testing.assert_close(scaled[name] - first[name], factor * (plain[name] - first[name]), rtol=0, atol=1e-6)
    assert torch.equal(scaled["ctc.weight"], first["ctc.weight"])
    assert torch.equal(scaled["decoder.output.weight"], plain["decoder.output.weight"])


def test_a_pattern_that_scales_nothing_is_refused_before_the_run_begins(tmp_path):
    job = write_job(tmp_path, {"optim.lr_scale": {"encoder": 0.1}})
    assert "matches only frozen tensors" in refused("train", job, "--set", "model.freeze=encoder")
    assert "The parts are encoder" in refused("train", job, "--set", "optim.lr_scale.encodr=0.1")
    assert not (tmp_path / "run").exists()
