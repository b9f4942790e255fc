extends: zero2
zero_optimization:
  offload_optimizer:
    device: cpu
