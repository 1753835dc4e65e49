from functools import partial

import torch

from accel_asr.engine.kernels import choose_kernels


def test_a_gpu_keeps_fused_attention_but_for_the_kind_that_plans_each_shape(request):
    cuda = torch.backends.cuda
    request.addfinalizer(lambda: cuda.enable_cudnn_sdp(True))
    for settings in (cuda.matmul, torch.backends.cudnn):
        request.addfinalizer(partial(setattr, settings, "allow_tf32", settings.allow_tf32))
    choose_kernels(torch.device("cuda"), tf32=True)
    assert cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    assert cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and not cuda.cudnn_sdp_enabled()
