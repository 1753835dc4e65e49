"""What the launcher asked for. It speaks through the environment, so importing this needs no torch."""

import itertools
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import psutil

from accel_asr.errors import UserError

_UNSUPPORTED = {
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
}


def flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def global_rank() -> int:
    return int(os.environ.get("RANK", 0)) if "LOCAL_RANK" in os.environ else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def launched() -> bool:
    """Whether this process is the child of `accelerate launch` or `torchrun`."""
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def _launchers_arguments() -> list[str]:
    try:
        return psutil.Process(os.getppid()).cmdline() if launched() else []
    except psutil.Error:
        return []


def command() -> str:
    """How to start this program again in the same way, up to its subcommand."""
    words = _launchers_arguments()
    start = next((number for number, word in enumerate(words) if Path(word).name in ("accelerate", "torchrun")), None)
    if start is not None and "accel_asr" in words[start:]:
        return shlex.join([Path(words[start]).name, *words[start + 1 : words.index("accel_asr", start) + 1]])
    return "accelerate launch -m accel_asr" if launched() else "accel-asr"


def precision() -> str | None:
    """The launcher exports `no` when nobody chose a precision, so that counts as unset."""
    chosen = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if chosen not in ("no", "bf16", "fp16"):
        raise UserError(f"The launcher's mixed_precision is {chosen}, but only bf16 and fp16 are supported.")
    return None if chosen == "no" else chosen


def users_thread_count() -> int | None:
    """OMP_NUM_THREADS, unless it is the 1 that launchers export by default, which would idle all other cores."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    if value == "1" and launched():
        try:
            value = psutil.Process(os.getppid()).environ().get("OMP_NUM_THREADS", "")
        except psutil.Error:
            return 1
    return int(value) if value.isdigit() and int(value) > 0 else None


def machine_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def local_cores() -> int:
    """The cores that one rank may fill."""
    return max(1, machine_cores() // local_ranks())


@dataclass(frozen=True)
class Request:
    engine: str
    world_size: int


def request() -> Request:
    for variable, name in _UNSUPPORTED.items():
        if flag(variable):
            raise UserError(f"The launch configuration asks for {name}, which is not supported. Use FSDP or ZeRO.")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("The launcher's dynamo_backend would break exact resuming. Remove it from the configuration.")
    ranked = "LOCAL_RANK" in os.environ
    if not ranked and (world_size() > 1 or _sibling_tasks() > 1):
        raise UserError(
            "This is one of several processes, but it has no LOCAL_RANK, so each would train alone as rank 0. "
            "Start one `accelerate launch` per machine, with a configuration such as accelerate_configs/ddp.yaml."
        )
    engine = "deepspeed" if flag("ACCELERATE_USE_DEEPSPEED") else "fsdp" if flag("ACCELERATE_USE_FSDP") else None
    if engine and not ranked:
        raise UserError(f"The environment asks for {engine}, but no launcher started ranks. Use `accelerate launch`.")
    _refuse_unstarted_ranks(ranked)
    return Request(engine or ("ddp" if world_size() > 1 else "single"), world_size())


def _sibling_tasks() -> int:
    """Copies of this command that `srun` or `mpirun` started."""
    names = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    return max(int(os.environ.get(name) or 1) for name in names)


def _launchers_option(name: str) -> str | None:
    spellings = (f"--{name}", f"--{name.replace('_', '-')}")
    words = [piece for word in _launchers_arguments() for piece in word.split("=", 1)]
    return next((after for word, after in itertools.pairwise(words) if word in spellings), None)


def _refuse_unstarted_ranks(ranked: bool) -> None:
    """Without a distributed type that starts ranks, `accelerate launch` silently starts one process for any number."""
    if ranked or not any("accelerate" in word for word in _launchers_arguments()[:3]):
        return
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file

    count, config = _launchers_option("num_processes"), _launchers_option("config_file") or default_config_file
    if count is None and Path(config).is_file() and "--cpu" not in _launchers_arguments():
        count = load_config_from_file(config).num_processes
    if int(count or 1) > 1:
        raise UserError(
            f"The launcher was asked for {count} processes but started one. Its configuration needs "
            "distributed_type: MULTI_GPU, as in accelerate_configs/ddp.yaml, which also gives real ranks on a CPU."
        )
