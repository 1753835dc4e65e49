"""Chooses between the CPU, CUDA and Apple's MPS, and explains to the user why a GPU is unused or slow."""

import importlib.util
import logging
import os
import shutil
import subprocess
from pathlib import Path

import torch

from accel_asr.engine import launcher
from accel_asr.errors import UserError
from accel_asr.utils.text import format_count

logger = logging.getLogger(__name__)

# The dtype of each half precision, by the name that jobs use.
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_NVIDIA_SMI_TIMEOUT_SECONDS = 10
_MIN_TRITON_CAPABILITY = (7, 0)  # the CUDA compute capability of a V100


def choose_device_type(setting: str) -> str:
    """Returns "cpu", "cuda" or "mps" for a value of `train.device`, and refuses a device that this machine lacks.

    `auto` never chooses MPS, which lacks ops that speech models need.
    """
    if launcher.asks_for_cpu():
        if setting not in ("auto", "cpu"):
            raise UserError(f'train.device is "{setting}", but the launcher asks for the CPU. Remove its use_cpu.')
        return "cpu"
    if setting == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    hint = "To take what this machine has, add --set train.device=auto."
    if setting == "cuda" and not torch.cuda.is_available():
        raise UserError(f'train.device is "cuda", but torch sees no GPU. {_explain_missing_cuda()} {hint}')
    if setting == "mps" and not torch.backends.mps.is_available():
        raise UserError(f'train.device is "mps", but torch sees no Apple GPU. {hint}')
    return setting


def require_a_gpu_for_each_rank(device_type: str) -> None:
    """Refuses more ranks than this machine has GPUs. Accelerate would let them share, and NCCL would fail or hang."""
    if device_type == "cpu":
        return
    ranks = launcher.local_world_size()
    gpus = torch.get_device_module(device_type).device_count()
    if ranks > gpus:
        raise UserError(
            f"The launcher started {ranks} ranks on this machine, but torch sees {format_count(gpus, 'GPU')}. "
            "Lower --num_processes to one rank for each GPU, or add --set train.device=cpu."
        )


def unused_gpu_warning(setting: str, device: torch.device) -> str | None:
    """Returns a warning if `train.device = "auto"` has chosen the CPU although this machine has a GPU."""
    if setting != "auto" or device.type != "cpu" or launcher.asks_for_cpu():
        return None
    if _has_nvidia_driver():
        return (
            f"This machine has an NVIDIA driver, but torch sees no GPU, so the CPU is used. {_explain_missing_cuda()} "
            'If you want the CPU, set train.device = "cpu".'
        )
    if torch.backends.mps.is_available():
        return 'The CPU is used, since Apple GPUs lack ops that some models need. train.device = "mps" tries the GPU.'
    return None


def _has_nvidia_driver() -> bool:
    """Returns whether an NVIDIA driver is loaded, without asking torch."""
    if _DRIVER_FILE.exists():
        return True
    # WSL has a driver but not that file. Finding `nvidia-smi` is not enough either, since a cluster's login node may
    # have the program and no driver. So the program is run.
    program = shutil.which("nvidia-smi")
    if program is None:
        return False
    try:
        result = subprocess.run([program, "-L"], capture_output=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        logger.debug("Assuming that there is no NVIDIA driver, since nvidia-smi failed: %s", error)
        return False
    return result.returncode == 0


def _explain_missing_cuda() -> str:
    """Returns sentences for the user that give the likely reasons why torch sees no GPU, each with its remedy."""
    causes = []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        causes.append(f'CUDA_VISIBLE_DEVICES is "{visible}". Unset it, or name a GPU that `nvidia-smi -L` lists.')
    if torch.version.cuda is None:
        causes.append(f"torch {torch.__version__} has no CUDA. Install a CUDA build: https://pytorch.org/get-started.")
    elif not causes:  # this cause is only a guess, so it is given only if nothing else explains the missing GPU
        causes.append(
            f"torch is built for CUDA {torch.version.cuda}. If `nvidia-smi` shows an older version, update the driver "
            "or install a torch for that version. A container needs --gpus all."
        )
    return " ".join(causes)


def has_fast_cpu_bf16() -> bool:
    """Returns whether the cores multiply in bf16 themselves, as AMD's do from Zen 4 and Xeons from Cooper Lake."""
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can turn it off
    return uses_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_amd_with_avx512() -> bool:
    """Returns whether the cores are AMD's from Zen 4 on. There, oneDNN's kernels are much faster than MKL's."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and has_fast_cpu_bf16() and torch.backends.mkldnn.is_available()


def fastest_precision(device: torch.device, cpu_bf16: bool = False) -> str:
    """Returns the precision that `auto` means on this device: bf16 or fp16 on an NVIDIA GPU, and fp32 elsewhere.

    `cpu_bf16` says that a CPU may take bf16, which only training on cores with `has_fast_cpu_bf16` does.
    """
    if device.type != "cuda":
        return "bf16" if cpu_bf16 and device.type == "cpu" else "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def emulated_bf16_warning(precision: str, device: torch.device, key: str) -> str | None:
    """Returns a warning if `precision` is bf16 on a GPU that only emulates it. `key` is the job key that set it."""
    if precision != "bf16" or fastest_precision(device) != "fp16":  # fp16 is fastest only on a GPU without real bf16
        return None
    name = torch.cuda.get_device_name(device)
    return f'This GPU ({name}) has no bf16, so torch emulates it, which is slow. Set {key} = "fp16".'


def explain_unsupported_mps_op(error: Exception) -> None:
    """Raises a `UserError` if `error` says that an Apple GPU cannot run the model. Otherwise it does nothing."""
    # torch raises NotImplementedError for an op that MPS lacks, and TypeError for float64.
    if isinstance(error, NotImplementedError | TypeError) and "MPS" in str(error):
        cause = str(error).partition(". ")[0].rstrip(".")
        raise UserError(f'This model cannot run on an Apple GPU: {cause}. Set train.device = "cpu".') from None


def find_triton_problem(device: torch.device) -> str | None:
    """Returns the reason why Triton, which torch needs to compile for an NVIDIA GPU, cannot be used on this device.

    Returns None if Triton works there, or is not needed.
    """
    if device.type != "cuda":
        return None
    if torch.cuda.get_device_capability(device) < _MIN_TRITON_CAPABILITY:
        return "this GPU is too old for Triton"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None
