extends: stage2
model: tiny
steps: 10
batch_size: 4
optimizer: {lr: 3.0e-3}
