"""What a step costs the host, and that the cheaper step still gives the CPU's result."""

import itertools
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from accel_asr.engine.transfer import PendingScalars
from accel_asr.models.components import attention
from accel_asr.models.conformer.network import Network
from accel_asr.training.loop import Loop
from scripts import tones
from scripts.bench import material
from tests.gpu.support import EXACT, IS_SIMULATED
from tests.support import (
    AN4_METHODS,
    command,
    edit_rows,
    events,
    losses,
    saved_steps,
    sets,
    state,
    tensors,
    toy_job,
    write_job,
)

# 70% of the 2,619 and 936 launches of a step that leaves its casts, its clipping and its masks to torch.
MAX_LAUNCHES = {"conformer": 1833, "whisper": 655}
STEPS = {"output_dir": "run", "data.train": "train.jsonl", "data.batch_size": 2, "data.workers": 0, "log.trackers": []}
STEPS |= {"train.steps": 9, "train.log_every": 1000, "train.precision": "bf16", "train.try_batches": False}


def step_costs(counters, job, *more):
    """The launches and the waits of steps 3 and 4, each from its start to the next one's."""
    counts, train_step = [], Loop.train_step

    def counted(loop, *arguments):
        counts.append((counters.launches(), counters.syncs()))
        if len(counts) == 5:
            raise SystemExit(0)  # before anything is saved
        return train_step(loop, *arguments)

    with mock.patch.object(Loop, "train_step", counted):
        command("train", job, *more)
    return [(new[0] - old[0], new[1] - old[1]) for old, new in itertools.pairwise(counts[2:])]


def test_the_base_conformer_keeps_its_budget_and_waits_only_inside_the_ctc_loss(tmp_path, counters):
    tones.write_corpus(tmp_path / "train.jsonl", ["a"] * 20)
    job = write_job(tmp_path, {"model.size": "base"}, base=STEPS)
    with mock.patch.object(F, "ctc_loss", lambda *arguments, loss=F.ctc_loss: loss(*arguments)):
        costs = step_costs(counters, job)
    for launches, waits in costs:
        assert 1000 < launches.total() <= MAX_LAUNCHES["conformer"]
        assert waits and all("<lambda>" in wait.site or "_ctc_loss_backward" in wait.kind for wait in waits), waits


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.matrix)])
def test_whisper_tiny_keeps_its_budget_and_never_waits(tmp_path, counters, precision):
    material.write_whisper(tmp_path / "whisper", "tiny")
    tones.write_corpus(tmp_path / "train.jsonl", ["a"] * 20)
    model = {
        "model.margin_seconds": 0.0,
        "model.family": "whisper",
        "model.pretrained": "whisper",
        "model.language": "en",
    }
    for launches, waits in step_costs(
        counters, write_job(tmp_path, {**model, "train.precision": precision}, base=STEPS)
    ):
        assert 400 < launches.total() <= MAX_LAUNCHES["whisper"] and not waits
        assert launches["_scaled_dot_product_flash_attention"] == 12


def test_a_step_of_three_micro_batches_casts_its_weights_once(tmp_path, counters):
    job = write_job(tmp_path, base=STEPS)
    (single, _), _ = step_costs(counters, job)
    (three, _), _ = step_costs(counters, job, *sets({"output_dir": "three", "train.accumulate": 3}))
    assert (single["_foreach_copy_"], three["_foreach_copy_"]) == (
        1 + 1,
        1 + 3,
    )  # the weights, and each pass's gradients


@pytest.mark.parametrize(
    "settings",
    [{"optim.clip_norm": 0.5}, {"optim.clip_norm": 0.0}, {"optim.name": "sgd", "optim.momentum": 0.9}, AN4_METHODS],
)
def test_clipping_and_stepping_on_the_device_give_the_cpus_result(tmp_path, settings):
    job = write_job(tmp_path, {**EXACT, **settings, "train.epochs": 1})
    for device in ("cuda", "cpu"):
        command("train", job, *sets({"output_dir": device, "train.device": device}))
    for field in ("loss", "grad_norm"):
        actual, wanted = ([line[field] for line in events(tmp_path / run, "train")] for run in ("cuda", "cpu"))
        assert actual == pytest.approx(wanted, rel=1e-3) and min(wanted) > 0.5
    for stem in ("model", "optimizer"):
        torch.testing.assert_close(
            tensors(tmp_path / "cuda", stem), tensors(tmp_path / "cpu", stem), rtol=1e-2, atol=2e-4
        )


@pytest.fixture(params=["prompt", "late"])
def _results_arriving(request):
    """A real GPU's results come some steps late. The simulated device's are there at once."""
    if request.param == "prompt":
        yield
    else:
        with mock.patch.object(PendingScalars, "have_arrived", False):
            yield


@pytest.mark.usefixtures("_results_arriving")
def test_the_device_skips_a_non_finite_step_as_the_host_does_and_it_is_named(tmp_path):
    job = toy_job(tmp_path, {"train.precision": "fp32", "train.log_every": 5, "data.workers": 0})
    edit_rows(tmp_path / "train.jsonl", lambda rows: rows[5].update(poison=True))
    on_cuda = command("train", job, *sets({"output_dir": "cuda", "train.device": "cuda", "train.tf32": False}))
    on_cpu = command("train", job, *sets({"output_dir": "cpu", "train.device": "cpu"}))
    assert on_cuda.err == on_cpu.err and on_cuda.err.count("train-5") == 3
    assert tensors(tmp_path / "cuda", "optimizer")["front.0.weight.step"] == 24 - 3
    assert losses(tmp_path / "cuda") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-3)
    torch.testing.assert_close(tensors(tmp_path / "cuda"), tensors(tmp_path / "cpu"), rtol=0, atol=1e-4)


@pytest.mark.usefixtures("_results_arriving")
def test_a_streak_of_skipped_steps_stops_the_run_before_it_saves(tmp_path):
    job = toy_job(tmp_path, {"train.max_skipped_steps": 3, "train.log_every": 100, "checkpoint.every": 6})
    edit_rows(tmp_path / "train.jsonl", lambda rows: [row | {"poison": True} for row in rows])
    error = command("train", job, expect=1).err
    assert "For 3 steps in a row" in error and "Step 3 was skipped" in error and "Step 4" not in error
    assert not (tmp_path / "run/checkpoints").exists() or saved_steps(tmp_path / "run") == []


@pytest.mark.usefixtures("_results_arriving")
def test_fp16_overflows_lower_the_scale_which_a_resume_keeps(tmp_path):
    job = toy_job(tmp_path, {"train.precision": "fp16", "data.batch_size": 1, "train.epochs": 1, "train.log_every": 11})
    assert "Warning" not in command("train", job, stop_at=6).err
    scale = state(tmp_path / "run")["loss_scale"][0]
    assert scale < 65536 and f"The loss scale is now {scale:g}." in (tmp_path / "run/train.log").read_text()
    command("train", job)
    lines = events(tmp_path / "run", "train")
    assert lines[-1]["loss_scale"] == 65536 / 2 ** sum(line["skipped_steps"] for line in lines)


def test_micro_batches_repeat_their_shapes_so_that_cudnn_can_reuse_its_plans(tmp_path):
    tones.write_corpus(tmp_path / "train.jsonl", tones.texts(120, 0, 40))
    job = write_job(tmp_path, {**EXACT, "train.epochs": 2, "data.batch_size": 2, "augment.speeds": [1.0]})
    lengths, forward = {"cuda": set(), "cpu": set()}, Network.forward

    def watched(network, waves, **more):
        if network.training:
            lengths[waves.device.type].add(waves.shape[1])
        return forward(network, waves, **more)

    with mock.patch.object(Network, "forward", watched):
        for device in lengths:
            command("train", job, *sets({"output_dir": device, "train.device": device, "train.try_batches": False}))
    assert len(lengths["cuda"]) < 0.7 * len(lengths["cpu"])
    assert losses(tmp_path / "cuda")[:20] == pytest.approx(losses(tmp_path / "cpu")[:20], rel=1e-3)


def packed_attention(query, key, value, query_starts, key_starts, longest_query, longest_key):
    """What torch's `varlen_attn` computes, which the simulated device lacks."""
    assert query_starts.dtype == torch.int32 and query_starts[-1] == len(query) and query_starts.equal(key_starts)
    assert query.dim() == 3 and query.dtype == torch.bfloat16 and query_starts.diff().max() <= longest_query
    spans = [slice(*edges) for edges in itertools.pairwise(query_starts.tolist())]
    heads_first = [[part[span].transpose(0, 1).float() for part in (query, key, value)] for span in spans]
    return torch.cat([F.scaled_dot_product_attention(*parts).transpose(0, 1) for parts in heads_first]).to(query.dtype)


def test_long_rows_take_the_flash_kernel_which_gives_the_masked_result():
    from torch.nn.attention import varlen

    if not IS_SIMULATED and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no flash kernel")
    inside = torch.arange(300, device="cuda") < torch.tensor([300, 1, 257, 64], device="cuda")[:, None]
    heads = torch.randn(4, 300, 3 * 2, 24, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weights = torch.randn(4, 300, 48, device="cuda") * inside[..., None]

    def attended(padding):
        output = attention.attend(*heads.chunk(3, 2), padding) * weights
        return output, torch.autograd.grad(output.sum(), heads)[0]

    with (
        mock.patch.object(torch.backends.cuda, "is_flash_attention_available", return_value=True),
        mock.patch.object(varlen, "varlen_attn", packed_attention if IS_SIMULATED else varlen.varlen_attn),
    ):
        padding = attention.KeyPadding.of(inside, 24, torch.bfloat16)
        assert padding.mask is None and attention.KeyPadding.of(inside[:, :100], 24, torch.bfloat16).boundaries is None
        flash = attended(padding)
    masked = attended(attention.KeyPadding(mask=attention.additive_mask(inside, torch.bfloat16)))
    torch.testing.assert_close(flash, masked, rtol=0.03, atol=0.03)
