"""The limit on oneDNN's kernel caches, which torch reads from the environment."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.support import command, write_job

VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
CONVOLVE_TWICE = """
import torch
from accel_asr.engine import host

host.limit_kernel_caches()
layer = torch.nn.Conv2d(16, 16, 3)
for _ in range(2):
    print("another pass", flush=True)
    for frames in range(8, 158):
        layer(torch.zeros(2, 16, frames, 8))
"""


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("users_setting", [{}, dict.fromkeys(VARIABLES, "4096")])
def test_old_kernels_are_dropped_unless_the_user_sizes_the_caches(users_setting):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    environment |= {"ONEDNN_VERBOSE": "profile_create", **users_setting}
    output = subprocess.check_output([sys.executable, "-c", CONVOLVE_TWICE], env=environment, text=True)
    _, first_pass, second_pass = output.split("another pass")
    assert "cache_miss" in first_pass
    assert ("cache_miss" in second_pass) == (not users_setting)


def test_training_limits_the_caches(tmp_path):
    with mock.patch.dict(os.environ):
        for name in VARIABLES:
            os.environ.pop(name, None)
        command("train", write_job(tmp_path, {"train.epochs": 1}))
        assert [os.environ[name] for name in VARIABLES] == ["128", "128"]
