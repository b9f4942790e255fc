extends: zero3
zero_optimization:
  offload_optimizer:
    device: cpu
  offload_param:
    device: cpu
