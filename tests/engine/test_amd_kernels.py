"""The kernels for AMD's cores compute what torch's own do. oneDNN runs them on any core, so they are forced on here."""

from copy import deepcopy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from accel_asr.engine import amd_linear
from accel_asr.models.components import attention
from accel_asr.models.components.features import length_mask

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def _on_amd(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(amd_linear, "is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(attention, "is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(amd_linear, "_MIN_MULTIPLICATIONS", 1)


def sped_up(model):
    model = deepcopy(model)
    amd_linear.speed_up_linear_layers(model, torch.device("cpu"))
    return model


@pytest.mark.parametrize("shape", [(6,), (5, 6), (3, 1, 6), (2, 3, 5, 6)])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_linear_layers_give_torchs_outputs_and_gradients(shape, frozen):
    plain = nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 1, bias=False), nn.Linear(1, 4))
    if frozen is not None:
        plain[frozen].requires_grad_(False)
    x = torch.randn(*shape, 2)[..., 0]  # with gaps in its memory

    def run(model):
        output = model(x)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return output, torch.autograd.grad(output.square().sum() + output.sum(), trained)

    with mock.patch.object(amd_linear, "onednn_linear", wraps=amd_linear.onednn_linear) as kernel:
        torch.testing.assert_close(run(sped_up(plain)), run(plain))
    assert kernel.call_count > 3


def test_a_linear_layers_output_can_be_changed_in_place():
    plain = nn.Sequential(nn.Linear(6, 7), nn.ReLU(inplace=True))
    x = torch.randn(2, 5, 6, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(model(x).sum(), x) for model in (sped_up(plain), plain)))


def test_autocast_is_left_to_torch():
    with torch.autocast("cpu", torch.bfloat16):
        assert sped_up(nn.Linear(6, 7))(torch.randn(5, 6)).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["unmasked", "padded", "causal"])
def test_attention_in_chunks_is_within_bf16s_rounding_of_the_exact_result(kind, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_OF_A_CHUNK", 2 * 4 * 9 * 9)  # two rows
    halves = [torch.randn(5, 4, 9, 8).bfloat16().requires_grad_() for _ in range(3)]
    exact = [tensor.detach().float().requires_grad_() for tensor in halves]
    frame_mask = length_mask(torch.tensor([9, 1, 4, 7, 2]), 9)
    weights = torch.randn(5, 4, 9, 8)

    def run(attend, inputs):
        mask = attention.additive_mask(frame_mask, inputs[0].dtype) if kind == "padded" else None
        output = attend(*inputs, mask, 0.0, kind == "causal").float()
        return output, *(gradient.float() for gradient in torch.autograd.grad(output, inputs, weights))

    expected = run(F.scaled_dot_product_attention, exact)
    with mock.patch.object(F, "scaled_dot_product_attention", side_effect=AssertionError):
        torch.testing.assert_close(run(attention.attend_by_head, halves), expected, atol=0.04, rtol=0.02)


def test_long_attention_keeps_no_scores_for_the_backward_pass():
    query = torch.randn(1, 2, 600, 8).bfloat16().requires_grad_()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        attention.attend_by_head(query, query, query, None)
    assert max(sizes) == query.numel()
