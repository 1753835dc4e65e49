# Optimizer state and gradients are sharded.
distributed_type: DEEPSPEED
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2  # one per GPU; --num_processes overrides it
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard  # one launcher per machine, as for the other engines
