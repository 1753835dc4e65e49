# Each rank holds the whole model. With no GPU this gives CPU ranks, which MULTI_CPU does not.
distributed_type: MULTI_GPU
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2  # one per GPU; --num_processes overrides it
