# Weights, gradients and optimizer state are sharded, block by block.
distributed_type: FSDP
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2  # one per GPU; --num_processes overrides it
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
