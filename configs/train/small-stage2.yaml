# Give init=STAGE1.
extends: stage2
steps: 200
batch_size: 16
group_by_length: false
optimizer:
  lr: 1.5e-4
  # Adam's steps ignore a weight's size, and these are over ten times as large as T5's queries.
  lr_scale: {projection: 40, attention_value: 20}
  betas: [0.9, 0.98]
save_every: 50
