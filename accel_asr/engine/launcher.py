"""Reads what the launcher has told this process: its rank, the number of ranks, and some training settings.

The launcher is `accelerate launch` or `torchrun`. It starts one process for each rank, and passes its settings on in
environment variables. Without a launcher, this process is rank 0 of 1. Importing this module does not import torch.
"""

import importlib.metadata
import logging
import os
import shlex
from pathlib import Path

import psutil

from accel_asr.errors import UserError
from accel_asr.utils.parallel import machine_cores

logger = logging.getLogger(__name__)

_LAUNCHER_PROGRAMS = ("accelerate", "torchrun")
_FIRST_QUIET_ACCELERATE = (1, 16)
# Settings that both a launch configuration and a job can hold: the launcher's name for each, and the job's.
_JOB_KEYS = {
    "gradient_accumulation_steps": "train.accumulate",
    "gradient_clipping": "optim.clip_norm",
    "mixed_precision": "train.precision",
}


def read_flag(variable: str) -> bool:
    """Returns whether this environment variable is set to a true value."""
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def is_launched() -> bool:
    """Returns whether this process is the child of `accelerate launch` or `torchrun`."""
    # `torchrun` always sets the first variable. `accelerate launch` always sets the second, even with dynamo off.
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def has_rank() -> bool:
    """Returns whether a launcher has given this process a rank. `accelerate launch` gives none to a lone process."""
    return "LOCAL_RANK" in os.environ


def global_rank() -> int:
    """Returns this process's rank among those of all machines."""
    # A launcher sets both RANK and LOCAL_RANK. A RANK alone comes from something else, and is ignored.
    return int(os.environ.get("RANK", 0)) if has_rank() else 0


def local_rank() -> int:
    """Returns this process's rank among those of its own machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def world_size() -> int:
    """Returns the number of ranks on all machines together."""
    return int(os.environ.get("WORLD_SIZE", 1))


def local_world_size() -> int:
    """Returns the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def local_cores() -> int:
    """Returns the number of CPU cores that one rank may use, if this machine's ranks divide them evenly."""
    return max(1, machine_cores() // local_world_size())


def read_command_line() -> list[str]:
    """Returns the launcher's own command line. It is empty if there is no launcher, or if it cannot be read."""
    if not is_launched():
        return []
    try:
        return psutil.Process(os.getppid()).cmdline()
    except psutil.Error as error:
        logger.debug("The launcher's command line cannot be read: %s", error)
        return []


def restart_command() -> str:
    """Returns the shell command that starts this program again in the same way, without a subcommand.

    An example is `accelerate launch --num_processes 8 -m accel_asr`.
    """
    words = read_command_line()
    for start, word in enumerate(words):
        program = Path(word).name
        arguments = words[start + 1 :]
        if program in _LAUNCHER_PROGRAMS and "accel_asr" in arguments:
            end = arguments.index("accel_asr") + 1
            return shlex.join([program, *arguments[:end]])
    return "accelerate launch -m accel_asr" if is_launched() else "accel-asr"


def can_shut_down_quietly() -> bool:
    """Returns whether the launcher has started this program itself, and would end on SIGTERM without a traceback.

    `accelerate launch` does so from release 1.16 on. Earlier releases and `torchrun` do not.
    """
    words = read_command_line()
    if "accel_asr" not in words or "accelerate" not in (Path(word).name for word in words):
        return False
    major, minor = importlib.metadata.version("accelerate").split(".")[:2]
    return (int(major), int(minor)) >= _FIRST_QUIET_ACCELERATE


def asks_for_cpu() -> bool:
    """Returns whether the launcher was told to use the CPU, by `--cpu` or by `use_cpu` in its configuration."""
    return read_flag("ACCELERATE_USE_CPU")


def read_precision() -> str | None:
    """Returns the launcher's `mixed_precision`, which is "bf16" or "fp16", or None if it is unset."""
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision == "no":  # the launcher exports this when nobody chose a precision, so it does not mean fp32
        return None
    if precision not in ("bf16", "fp16"):
        raise UserError(f"The launcher's mixed_precision is {precision}, but only bf16 and fp16 are supported.")
    return precision


def read_accumulation() -> int | None:
    """Returns the launcher's `gradient_accumulation_steps`, or None if it is unset."""
    value = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    if value == "1":  # `accelerate config` writes this when nobody chose a number
        return None
    return int(value) if value.isdigit() else None


def read_user_thread_count() -> int | None:
    """Returns the OMP_NUM_THREADS that the user has set, or None if they have set none."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    if value == "1" and is_launched():
        # Launchers export 1 by default, which would leave all other cores unused. If the user has set the 1, it is in
        # the launcher's own environment too.
        try:
            value = psutil.Process(os.getppid()).environ().get("OMP_NUM_THREADS", "")
        except psutil.Error as error:
            logger.debug("Keeping OMP_NUM_THREADS=1, since the launcher's environment cannot be read: %s", error)
            return 1
    if value.isdigit() and int(value) > 0:
        return int(value)
    return None


def require_same_as_job(setting: str, launcher_value: object, job_value: object) -> None:
    """Refuses a setting of the launch configuration that contradicts the job. An unset one, given as None, is fine."""
    if launcher_value is not None and launcher_value != job_value:
        raise UserError(
            f"The launch configuration has {setting} = {launcher_value}, but the job's "
            f"{_JOB_KEYS[setting]} is {job_value}. Set it in the job only."
        )
