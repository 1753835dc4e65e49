# One process, on a GPU if there is one.
distributed_type: 'NO'
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 1
