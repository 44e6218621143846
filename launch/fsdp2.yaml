# Shard the model, its gradients and the optimizer over the processes:
#   accelerate launch --config_file launch/fsdp2.yaml --num_processes 8 train.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false
  # To choose which layers are gathered one at a time, name their classes:
  # fsdp_transformer_layer_cls_to_wrap: GPT2Block
