"""The transducer's loss and searches on CUDA."""

import pytest
import torch

from accel_asr.models.biasing.bias import Bias
from accel_asr.models.transducer.beam_search import beam_search
from accel_asr.models.transducer.greedy_search import greedy_search
from tests.models.transducer.test_loss import TDT, Batch, assert_stable_in_half_precision
from tests.models.transducer.test_search import network_of

SHAPES = [(30, 9), (1, 2), (12, 0)]


@pytest.mark.parametrize("durations", [(), TDT])
def test_the_loss_is_the_cpus_and_is_stable_in_half_precision(durations):
    on_cpu, on_cuda = (Batch.of(SHAPES, durations, device=device) for device in ("cpu", "cuda"))
    found, expected = (batch.with_gradients(batch.ours()) for batch in (on_cuda, on_cpu))
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-2, atol=1e-2)  # TF32 may be on
    assert_stable_in_half_precision(durations, torch.bfloat16, 1.0, "cuda")
    assert_stable_in_half_precision(durations, torch.float16, 65536.0, "cuda")


def test_the_loss_waits_for_the_gpu_only_to_choose_the_cells_of_its_backward_pass(counters):
    batch = Batch.of(SHAPES, TDT, device="cuda")
    counters.reset()
    loss = batch.ours().sum()
    assert not counters.syncs()
    loss.backward()
    assert sum(counters.syncs().values()) == 1


@pytest.mark.parametrize("kind", ["tdt", "rnnt"])
@torch.no_grad()
def test_both_searches_find_what_they_find_on_the_cpu(kind):
    network, encoded = network_of(kind, 12, seed=1, max_symbols_per_step=3), 2 * torch.randn(2, 6, 16)
    found = []
    for device in ("cpu", "cuda"):
        arguments = (network.to(device), encoded.to(device), [6, 4])
        found.append(
            [
                [token[:3] for token in row]
                for row in greedy_search(*arguments) + beam_search(*arguments, 3, Bias(("a",) * 99))
            ]
        )
    assert any(found[0]) and found[0] == found[1]
