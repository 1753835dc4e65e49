"""The text of the configuration files for `accelerate launch`, which `accel-asr configs` writes.

The repository's `accelerate_configs/` holds the same files. None of them sets a precision, since the job does that.
"""

_ONE_MACHINE = "compute_environment: LOCAL_MACHINE\nnum_machines: 1\n"
_TWO_RANKS = f"{_ONE_MACHINE}num_processes: 2  # one per GPU; --num_processes overrides it\n"


def _format_zero_config(comment: str, stage: int, extra_settings: str = "") -> str:
    """Returns the file for one ZeRO stage. `extra_settings` holds further indented lines of `deepspeed_config`."""
    return (
        f"# {comment}\n"
        "distributed_type: DEEPSPEED\n"
        f"{_TWO_RANKS}"
        "deepspeed_config:\n"
        f"  zero_stage: {stage}\n"
        f"{extra_settings}"
        "  deepspeed_multinode_launcher: standard  # one launcher per machine, as for the other engines\n"
    )


# The YAML text of each file, by its name without the extension.
CONFIGS = {
    "single": f"# One process, on a GPU if there is one.\ndistributed_type: 'NO'\n{_ONE_MACHINE}num_processes: 1\n",
    "ddp": (
        "# Each rank holds the whole model. With no GPU this gives CPU ranks, which MULTI_CPU does not.\n"
        f"distributed_type: MULTI_GPU\n{_TWO_RANKS}"
    ),
    "fsdp": (
        "# Weights, gradients and optimizer state are sharded, block by block.\n"
        f"distributed_type: FSDP\n{_TWO_RANKS}"
        "fsdp_config:\n"
        "  fsdp_version: 2\n"
        "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"
        "  fsdp_reshard_after_forward: true\n"
    ),
    "zero1": _format_zero_config("Optimizer state is sharded.", 1),
    "zero2": _format_zero_config("Optimizer state and gradients are sharded.", 2),
    "zero3": _format_zero_config("Optimizer state, gradients and weights are sharded.", 3),
    "zero3-offload": _format_zero_config(
        "As zero3, with the shards kept in host memory.",
        3,
        "  offload_optimizer_device: cpu\n  offload_param_device: cpu\n",
    ),
    "multi-node": (
        "# DDP over several machines that share the run's folder. On each, run one launcher with\n"
        "#   --machine_rank 0, 1, ... --main_process_ip ADDRESS_OF_MACHINE_0\n"
        "distributed_type: MULTI_GPU\n"
        "compute_environment: LOCAL_MACHINE\n"
        "num_machines: 2\n"
        "num_processes: 2  # over all machines; --num_processes overrides it\n"
        "machine_rank: 0\n"
        "main_process_ip: 127.0.0.1\n"
        "main_process_port: 29500\n"
        "rdzv_backend: static\n"
        "same_network: true\n"
    ),
}
