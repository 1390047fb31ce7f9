# DDP over two machines with 8 GPUs each. It has been run only on CPUs, with --num_processes 2.
# Launch on each machine with --machine_rank and --main_process_ip. --output_dir must be on a shared file system.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
