# Give init=STAGE1.
extends: stage2
steps: 200
batch_size: 16
optimizer:
  lr: 3.0e-4
  lr_scale: {projection: 7}
  betas: [0.9, 0.98]
save_every: 50
