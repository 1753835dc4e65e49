"""The launch configurations in `accelerate_configs/`. None has a precision: that is the job's."""

_MACHINE = "compute_environment: LOCAL_MACHINE\nnum_machines: 1\n"
_RANKS = f"{_MACHINE}num_processes: 2  # one per GPU; --num_processes overrides it\n"


def _zero(comment: str, stage: int, more: str = "") -> str:
    return (
        f"# {comment}\ndistributed_type: DEEPSPEED\n{_RANKS}deepspeed_config:\n  zero_stage: {stage}\n{more}"
        "  deepspeed_multinode_launcher: standard  # one launcher per machine, as for the other engines\n"
    )


CONFIGS = {
    "single": f"# One process, on a GPU if there is one.\ndistributed_type: 'NO'\n{_MACHINE}num_processes: 1\n",
    "ddp": (
        "# Each rank holds the whole model. With no GPU this gives CPU ranks, which MULTI_CPU does not.\n"
        f"distributed_type: MULTI_GPU\n{_RANKS}"
    ),
    "fsdp": (
        "# Weights, gradients and optimizer state are sharded, block by block.\n"
        f"distributed_type: FSDP\n{_RANKS}"
        "fsdp_config:\n"
        "  fsdp_version: 2\n"
        "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"
        "  fsdp_reshard_after_forward: true\n"
    ),
    "zero1": _zero("Optimizer state is sharded.", 1),
    "zero2": _zero("Optimizer state and gradients are sharded.", 2),
    "zero3": _zero("Optimizer state, gradients and weights are sharded.", 3),
    "zero3-offload": _zero(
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
