"""Batch normalisation's statistics are those of one process that sees only real micro-batches."""

import copy

import pytest
import torch
from torch import nn

from accel_asr.training.batch_norm import RunningStatistics
from tests.support import command, sets, tensors, toy_job


@pytest.mark.parametrize("momentum", [0.1, None])
def test_two_ranks_keep_the_statistics_that_torch_keeps_in_one_process(momentum):
    torch.manual_seed(0)
    batches, reference = torch.randn(5, 8, 3) * 2 + 1, nn.BatchNorm1d(3, momentum=momentum)
    models, shares = [copy.deepcopy(reference) for _ in range(2)], []

    def gather(own):
        shares.append(own)
        return torch.cat(shares[::-1])  # the main rank comes last, so it has both

    for rank in (1, 0):
        statistics = RunningStatistics(models[rank], gather)
        with statistics.step():
            for slot in range(rank, 6, 2):
                with statistics.forward_pass(is_real=slot < 5):
                    output = models[rank](batches[slot % 5])
                output.sum().backward()
    for batch in batches:
        reference(batch)
    torch.testing.assert_close(models[0].state_dict(), reference.state_dict())


def test_a_layer_that_its_model_keeps_out_of_training_mode_computes_as_before():
    norm, batch = nn.BatchNorm1d(3).eval(), torch.randn(4, 3)
    norm.running_mean += 2
    wanted, statistics = norm(batch), RunningStatistics(norm, lambda own: own)
    with statistics.step(), statistics.forward_pass(is_real=True):
        assert torch.equal(norm(batch), wanted)
    assert torch.equal(norm(batch), wanted)


def test_a_run_with_batch_normalisation_keeps_fillers_out_of_its_statistics(tmp_path):
    """The 8 micro-batches of an epoch make two steps of 3, and one of 2 with a filler."""
    job = toy_job(tmp_path, {"model.batch_norm": True, "optim.lr": 0.0, "train.epochs": 1})
    command("train", job, *sets({"output_dir": "plain"}))
    command("train", job, *sets({"train.accumulate": 3}))
    assert tensors(tmp_path / "run")["front.1.num_batches_tracked"] == 8
    torch.testing.assert_close(tensors(tmp_path / "run"), tensors(tmp_path / "plain"))
