"""Choosing the kind of device, and telling the user when a GPU is there but unused."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import torch

from accel_asr.engine import launcher
from accel_asr.errors import UserError
from accel_asr.utils.text import format_count

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_NVIDIA_SMI_SECONDS = 10
_OLDEST_TRITON_CAPABILITY = (7, 0)


def choose_device_type(setting: str) -> str:
    """What `train.device` means on this machine. `auto` never takes MPS, which lacks ops that speech models need."""
    if launcher.flag("ACCELERATE_USE_CPU"):
        if setting not in ("auto", "cpu"):
            raise UserError(f'train.device is "{setting}", but the launcher asks for the CPU. Remove its use_cpu.')
        return "cpu"
    if setting == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    hint = "To take what this machine has, add --set train.device=auto."
    if setting == "cuda" and not torch.cuda.is_available():
        raise UserError(f'train.device is "cuda", but torch sees no GPU. {_why_no_cuda()} {hint}')
    if setting == "mps" and not torch.backends.mps.is_available():
        raise UserError(f'train.device is "mps", but torch sees no Apple GPU. {hint}')
    return setting


def require_a_gpu_for_each_rank(device_type: str) -> None:
    """Accelerate would put several ranks on one GPU, where NCCL fails or hangs."""
    if device_type == "cpu":
        return
    ranks, gpus = launcher.local_ranks(), torch.get_device_module(device_type).device_count()
    if ranks > gpus:
        raise UserError(
            f"The launcher started {ranks} ranks on this machine, but torch sees {format_count(gpus, 'GPU')}. "
            "Lower --num_processes to one rank for each GPU, or add --set train.device=cpu."
        )


def unused_gpu_warning(setting: str, device: torch.device) -> str | None:
    """For a command that `auto` has put on the CPU although the machine has a GPU."""
    if setting != "auto" or device.type != "cpu" or launcher.flag("ACCELERATE_USE_CPU"):
        return None
    if _has_nvidia_driver():
        return (
            f"This machine has an NVIDIA driver, but torch sees no GPU, so the CPU is used. {_why_no_cuda()} "
            'If you want the CPU, set train.device = "cpu".'
        )
    if torch.backends.mps.is_available():
        return 'The CPU is used, since Apple GPUs lack ops that some models need. train.device = "mps" tries the GPU.'
    return None


def _has_nvidia_driver() -> bool:
    """WSL has no file for the driver, and a cluster's login node may have `nvidia-smi` with no driver behind it."""
    if _DRIVER_FILE.exists():
        return True
    if (program := shutil.which("nvidia-smi")) is None:
        return False
    try:
        return subprocess.run([program, "-L"], capture_output=True, timeout=_NVIDIA_SMI_SECONDS).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _why_no_cuda() -> str:
    """The likely causes, each with its cure."""
    causes = []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        causes.append(f'CUDA_VISIBLE_DEVICES is "{visible}". Unset it, or name a GPU that `nvidia-smi -L` lists.')
    if torch.version.cuda is None:
        causes.append(f"torch {torch.__version__} has no CUDA. Install a CUDA build: https://pytorch.org/get-started.")
    elif not causes:
        causes.append(
            f"torch is built for CUDA {torch.version.cuda}. If `nvidia-smi` shows an older version, update the driver "
            "or install a torch for that version. A container needs --gpus all."
        )
    return " ".join(causes)


def fastest_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def emulated_bf16_warning(precision: str, device: torch.device, key: str) -> str | None:
    if precision != "bf16" or fastest_precision(device) != "fp16":
        return None
    name = torch.cuda.get_device_name(device)
    return f'This GPU ({name}) has no bf16, so torch emulates it, which is slow. Set {key} = "fp16".'


def explain_unsupported_mps_op(error: Exception) -> None:
    """torch raises one of these two for an op that MPS lacks, and for float64."""
    if isinstance(error, NotImplementedError | TypeError) and "MPS" in str(error):
        cause = str(error).partition(". ")[0].rstrip(".")
        raise UserError(f'This model cannot run on an Apple GPU: {cause}. Set train.device = "cpu".') from None


def why_no_triton(device: torch.device) -> str | None:
    """torch compiles for a GPU through Triton."""
    if device.type != "cuda":
        return None
    if torch.cuda.get_device_capability(device) < _OLDEST_TRITON_CAPABILITY:
        return "this GPU is too old for Triton"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"
