"""Casting the weights once a step gives autocast's own result, bit for bit."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_asr.engine import half_weights
from accel_asr.engine.half_weights import HalfWeights


class Awkward(nn.Module):
    """It has a tied head, a frozen weight, an unused layer, a part in fp32 and a part that is recomputed."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.convolution = nn.Conv1d(8, 8, 3, padding="same", groups=2)
        self.reflecting = nn.Conv1d(8, 8, 3, padding=1, padding_mode="reflect")
        self.frozen, self.unused, self.exact, self.recomputed = (nn.Linear(8, 8) for _ in range(4))
        self.frozen.weight.requires_grad_(False)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.frozen(self.reflecting(self.convolution(self.embedding(tokens).mT)).mT)
        with torch.no_grad():
            offset = self.recomputed(x)
        with torch.autocast("cpu", enabled=False):
            x = self.exact(x.float())
        x = checkpoint(lambda x: self.recomputed(x).tanh(), x, use_reentrant=False) + offset
        return self.head(x).float().square().mean()


@pytest.mark.parametrize("group_values", [1, 200, 10**6])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_weights_follow_plain_autocast_over_steps_of_two_micro_batches(monkeypatch, group_values, dtype):
    monkeypatch.setattr(half_weights, "_GROUP_ELEMENTS", group_values)
    torch.manual_seed(0)
    plain = Awkward()
    cast_once = copy.deepcopy(plain)
    halves = HalfWeights(cast_once, "cpu", dtype)
    for micro_batches in torch.randint(11, (3, 2, 4, 5)):
        with halves.step(len(micro_batches)):
            for model in (plain, cast_once):
                for tokens in micro_batches:
                    with torch.autocast("cpu", dtype):
                        loss = model(tokens)
                    loss.backward()
        assert cast_once.unused.weight.grad is None and cast_once.convolution.weight.grad.dtype == torch.float32
        for model in (plain, cast_once):
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
    torch.testing.assert_close(cast_once.state_dict(), plain.state_dict(), rtol=0, atol=0)
