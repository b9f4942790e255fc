# In-context tuning of low-rank adapters alone. Give model, data and out.
model:
  lora: {rank: 16, alpha: 32}
trainable: [lora]
optimizer: {lr: 3.0e-4}
