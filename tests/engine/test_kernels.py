"""The kernels that a run chooses: fused attention on a GPU, and repeatable sums on a CPU."""

from functools import partial

import torch

from accel_asr.engine.kernels import choose_kernels
from tests.support import command, write_job


def test_a_gpu_keeps_fused_attention_but_for_the_kind_that_plans_each_shape(request):
    cuda = torch.backends.cuda
    request.addfinalizer(lambda: cuda.enable_cudnn_sdp(True))
    for settings in (cuda.matmul, torch.backends.cudnn):
        request.addfinalizer(partial(setattr, settings, "allow_tf32", settings.allow_tf32))
    choose_kernels(torch.device("cuda"), tf32=True)
    assert cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    assert cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and not cuda.cudnn_sdp_enabled()


def test_in_training_a_lookup_large_enough_for_several_threads_has_one_gradient(tmp_path):
    threads = torch.get_num_threads()
    torch.set_deterministic_debug_mode("default")
    command("train", write_job(tmp_path), stop_at=1)
    torch.set_num_threads(2)
    try:
        table, rows = torch.randn(20, 384, requires_grad=True), torch.arange(20).repeat(256, 1)
        weights = torch.randn(256, 20, 384)
        first, *others = (torch.autograd.grad(table[rows], table, weights)[0] for _ in range(20))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)
