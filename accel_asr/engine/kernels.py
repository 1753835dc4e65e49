"""Which of torch's kernels are used."""

import torch
import torch.utils.deterministic


def choose_kernels(device: torch.device, tf32: bool) -> None:
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        # From the H100 on, torch prefers cuDNN's attention. That builds a plan for each new shape, which takes far
        # longer than a step, and speech brings new shapes all the time. The other fused kernels need no plan.
        torch.backends.cuda.enable_cudnn_sdp(False)


def make_repeatable(device: torch.device) -> None:
    """On a CPU, threads would add up the gradient of a large lookup, such as Whisper's positions, in any order."""
    if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
        torch.set_deterministic_debug_mode("warn")
        # Filling each new tensor costs time, and only hides reads of memory that was never written.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
