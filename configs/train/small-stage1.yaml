extends: stage1
model: small
steps: 160
batch_size: 32
optimizer:
  # The Q-Former moves slowly, to keep what DINOv2 knows of classes that it is not shown.
  lr: 1.0e-4
  # The projection's weights are as large as Flan-T5's word embeddings need them to be.
  lr_scale: {projection: 400}
  warmup: 0.1
save_every: 50
