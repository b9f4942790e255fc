# The settings of the released MMICL scripts, which give the Q-Former no text.
extends: stage2
model: {extends: instructblip-xl, qformer_text: none}
too_long: skip
unspellable: skip
epochs: 3
batch_size: 144
optimizer: {lr: 1.0e-4, weight_decay: 5.0e-4, warmup: 0.2, schedule: constant}
