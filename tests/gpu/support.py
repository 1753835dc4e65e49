"""What the tests of the CUDA path share."""

import contextlib
import gc
import os
import sys
from unittest import mock

import pytest
import torch

from tests.support import ROOT

IS_SIMULATED = "fake_cuda" in sys.modules
needs_a_real_gpu = pytest.mark.skipif(IS_SIMULATED, reason="the simulated device cannot compile or replay graphs")

# With no dropout and no masks, a run draws nothing from the device's generator, so it can be compared with a CPU's.
NO_NOISE = {"model.dropout": 0.0, "augment.time_masks": 0, "augment.frequency_masks": 0}
EXACT = {**NO_NOISE, "train.precision": "fp32", "train.tf32": False, "decode.precision": "fp32", "data.workers": 0}


def max_ranks():
    """Returns how many ranks a test may launch: two, unless the machine has only one GPU."""
    return 2 if IS_SIMULATED else min(torch.cuda.device_count(), 2)


def environment(gpus):
    """Returns the environment variables that make a new process see that many devices."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:gpus]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible), "FAKE_CUDA_DEVICES": str(gpus), "PYTHONPATH": paths}


@contextlib.contextmanager
def only_free(size):
    """Fills the device's memory, and leaves only that many bytes free."""
    gc.collect()
    torch.cuda.empty_cache()
    ballast = torch.empty(max(torch.cuda.mem_get_info()[0] - size, 0), dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


@contextlib.contextmanager
def as_a_t4():
    """Makes torch report a T4, which has no bf16."""
    with (
        mock.patch.object(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(7, 5)),
    ):
        yield


@contextlib.contextmanager
def linear_types():
    """Yields the types of the outputs of linear layers in evaluation mode, and whether TF32 was allowed for each."""
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and not module.training:
            seen.add((output.device.type, output.dtype, torch.backends.cuda.matmul.allow_tf32))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield seen
