"""Works out which engine the launcher (`accelerate launch` or `torchrun`) asks for, and on how many ranks.

An engine is a way to run the model: one process, DDP, FSDP or DeepSpeed. Accelerate accepts some wrong launches, and
then trains in another way than the user meant, such as on one process instead of eight. This module refuses them.
"""

import itertools
import os
from dataclasses import dataclass

from accel_asr.engine import accelerate_private, launcher
from accel_asr.errors import UserError

# Features of Accelerate that no engine supports, by the environment variable that turns each one on.
_UNSUPPORTED_FEATURES = {
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
}
# The variables in which `srun` and `mpirun` say how many copies of a command they have started.
_TASK_COUNT_VARIABLES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# A command line names its program within this many words, as in `python -m accelerate.commands.launch`.
_PROGRAM_WORDS = 3


@dataclass(frozen=True)
class LaunchRequest:
    """What the launcher asks for. `Ranks` and `Engine` check that this is also what has started."""

    engine: str  # single, ddp, fsdp or deepspeed
    world_size: int


def read_launch_request() -> LaunchRequest:
    """Returns what the launcher asks for, which is a single process if there is no launcher."""
    _refuse_unsupported_features()
    world_size = launcher.world_size()
    sharded_engine = _read_sharded_engine()
    if not launcher.has_rank():
        _require_lone_process(sharded_engine)
    if sharded_engine is not None:
        return LaunchRequest(sharded_engine, world_size)
    return LaunchRequest("ddp" if world_size > 1 else "single", world_size)


def _refuse_unsupported_features() -> None:
    for variable, feature in _UNSUPPORTED_FEATURES.items():
        if launcher.read_flag(variable):
            raise UserError(f"The launch configuration asks for {feature}, which is not supported. Use FSDP or ZeRO.")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("The launcher's dynamo_backend would break exact resuming. Remove it from the configuration.")


def _read_sharded_engine() -> str | None:
    """Returns "deepspeed" or "fsdp" if the launcher asks for one of them, and None otherwise."""
    if launcher.read_flag("ACCELERATE_USE_DEEPSPEED"):
        return "deepspeed"
    if launcher.read_flag("ACCELERATE_USE_FSDP"):
        return "fsdp"
    return None


def _require_lone_process(sharded_engine: str | None) -> None:
    """Checks that this process, which was given no rank, is really meant to train alone."""
    if launcher.world_size() > 1 or _count_cluster_tasks() > 1:
        raise UserError(
            "This is one of several processes, but it has no LOCAL_RANK, so each would train alone as rank 0. "
            "Start one `accelerate launch` per machine, with a configuration such as accelerate_configs/ddp.yaml."
        )
    if sharded_engine is not None:
        raise UserError(
            f"The environment asks for {sharded_engine}, but no launcher started ranks. Use `accelerate launch`."
        )
    # With a distributed_type such as NO or MULTI_CPU, `accelerate launch` silently ignores --num_processes and starts
    # one process. The requested number is then found only on its command line or in its configuration file.
    process_count = _read_requested_process_count()
    if process_count > 1:
        raise UserError(
            f"The launcher was asked for {process_count} processes but started one. Its configuration needs "
            "distributed_type: MULTI_GPU, as in accelerate_configs/ddp.yaml, which also gives real ranks on a CPU."
        )


def _count_cluster_tasks() -> int:
    """Returns how many copies of this command `srun` or `mpirun` has started, or 1 if neither is in use."""
    return max(int(os.environ.get(variable) or 1) for variable in _TASK_COUNT_VARIABLES)


def _read_requested_process_count() -> int:
    """Returns the number of processes that `accelerate launch` was asked for, or 1 if it is not the launcher."""
    command_line = launcher.read_command_line()
    if not any("accelerate" in word for word in command_line[:_PROGRAM_WORDS]):
        return 1
    count: str | int | None = _find_option(command_line, "num_processes")
    if count is None and "--cpu" not in command_line:  # with --cpu, the launcher ignores its default configuration
        count = accelerate_private.read_configured_process_count(_find_option(command_line, "config_file"))
    return int(count or 1)


def _find_option(command_line: list[str], name: str) -> str | None:
    """Returns the value in `--name VALUE` or `--name=VALUE`, or None. Hyphens may replace the name's underscores."""
    spellings = (f"--{name}", f"--{name.replace('_', '-')}")
    words = [piece for word in command_line for piece in word.split("=", 1)]
    for word, next_word in itertools.pairwise(words):
        if word in spellings:
            return next_word
    return None
