"""Which of torch's kernels a GPU uses."""

import torch


def choose_kernels(device: torch.device, tf32: bool) -> None:
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        # From the H100 on, torch prefers cuDNN's attention. That builds a plan for each new shape, which takes far
        # longer than a step, and speech brings new shapes all the time. The other fused kernels need no plan.
        torch.backends.cuda.enable_cudnn_sdp(False)
