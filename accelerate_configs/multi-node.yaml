# DDP over several machines that share the run's folder. On each, run one launcher with
#   --machine_rank 0, 1, ... --main_process_ip ADDRESS_OF_MACHINE_0
distributed_type: MULTI_GPU
compute_environment: LOCAL_MACHINE
num_machines: 2
num_processes: 2  # over all machines; --num_processes overrides it
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
