# Several machines that share the run's folder. On each, with its own rank:
#   accelerate launch --config_file launch/multi_machine.yaml \
#       --main_process_ip FIRST_MACHINE --machine_rank 0 train.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2  # On all machines together.
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
