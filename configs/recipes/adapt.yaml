# From labelled rows to the best way of answering them.
kind: adapt
model: smolvlm
tuning:
  config: lora
  model:
    lora: {rank: 16, alpha: 32, targets: [attention, mlp], depth: 0.73}
  batch_size: 1
  optimizer: {lr: 1.0e-3, betas: [0.9, 0.99]}
  save_every: 50
audit: {conditions: no_demonstrations}
