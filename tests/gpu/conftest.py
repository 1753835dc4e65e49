"""These tests need CUDA: the simulated device under `make test`, or real GPUs under `make test-gpu`."""

import os
import sys
from unittest import mock

import pytest
import torch

from tests.gpu.support import IS_SIMULATED


@pytest.fixture(scope="package", autouse=True)
def _on_cuda(request):
    if request.config.getoption("--gpu"):
        if IS_SIMULATED or not torch.cuda.is_available():
            pytest.exit("--gpu was given, but torch sees no GPU.", returncode=1)
    elif not IS_SIMULATED:
        pytest.skip("needs `make test` with ../shared/tools/fake_cuda and the CPU build of torch 2.13, or --gpu")
    kernels = torch.library.Library("aten", "IMPL")
    if IS_SIMULATED:
        kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    with mock.patch.dict(os.environ):
        del os.environ["ACCELERATE_USE_CPU"]
        yield


def _lstm_cell(from_input, from_hidden, cell, input_bias, hidden_bias):
    """The simulated device lacks this kernel, with which an LSTM runs on CUDA where there is no cuDNN."""
    gates = from_input + from_hidden + input_bias + hidden_bias
    write, keep, candidate, read = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, gates


@pytest.fixture
def counters():
    """The simulated device's counts of launches, waits and pinned bytes."""
    if not IS_SIMULATED:
        pytest.skip("only the simulated device counts")
    sys.modules["fake_cuda"].reset()
    return sys.modules["fake_cuda"]
