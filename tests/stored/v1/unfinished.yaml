data: data
out: unfinished
init: run
trainable: [projection, attention_value]
steps: 4
batch_size: 2
optimizer: {lr: 0.01}
precision: fp32
cache: {folder: cache}
log_to: []
