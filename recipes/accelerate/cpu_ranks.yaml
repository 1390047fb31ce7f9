# Two processes on one machine's CPU, joined by gloo.
# MULTI_GPU is no mistake: with MULTI_CPU, accelerate starts a single process and does not say so.
# The recipes choose the CPU where there is no GPU; elsewhere pass them --use_cpu.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
