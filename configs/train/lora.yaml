# In-context tuning of low-rank adapters alone. Give model, data and out.
model:
  lora: {}
trainable: [lora]
optimizer: {lr: 3.0e-4}
