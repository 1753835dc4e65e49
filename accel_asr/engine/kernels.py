"""Sets torch's global switches that decide which kernels it runs: fast ones on a GPU, repeatable ones on a CPU."""

import torch
import torch.utils.deterministic


def choose_kernels(device: torch.device, tf32: bool) -> None:
    """On an NVIDIA GPU, allows or forbids TF32, and turns off cuDNN's attention. Other devices need nothing."""
    if device.type != "cuda":
        return
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.allow_tf32 = tf32
    # From the H100 on, torch prefers cuDNN's attention, which builds a plan for each new shape. One plan takes far
    # longer than a step, and speech brings new shapes all the time. The other fused attention kernels need no plan.
    torch.backends.cuda.enable_cudnn_sdp(False)


def make_repeatable(device: torch.device) -> None:
    """On a CPU, makes torch use its deterministic algorithms, so that the same job gives the same bits.

    Otherwise threads add up the gradient of a large table lookup, such as Whisper's position embedding, in any order.
    """
    if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
        torch.set_deterministic_debug_mode("warn")  # an op with no deterministic version warns, instead of raising
        # That mode would also fill each new tensor. This costs time, and only hides reads of unwritten memory.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
