# accelerate launch --config_file configs/zero3.yaml --num_processes 8 sft_train.py ...
# Each GPU holds a slice of the weights, the gradients and the optimizer's state.
# The scripts pass --batch-size, --grad-accum, --grad-clip and --precision on to DeepSpeed.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
mixed_precision: "no"
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: false
  zero3_save_16bit_model: true
  offload_optimizer_device: none
  offload_param_device: none
