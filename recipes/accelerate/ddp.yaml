# One process for each GPU of one machine. Set the count with --num_processes. Not run on GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
gpu_ids: all
