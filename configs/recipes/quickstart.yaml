# From class folders to a model that learns new classes from its context, with the proof.
kind: quickstart
model: small
captions: {task: caption}
episodes:
  labels: made_up
  # A repeated value is drawn more often.
  ways: [2, 3, 4, 5, 5, 6]
  shots: [1, 1, 1, 2]
  max_demonstrations: 8
  episodes: 3200
stage1: {config: small-stage1}
stage2: {config: small-stage2}
evaluate: {ways: 5, shots: 1, limit: 1000}
shapes: {ways: [2, 5, 8], shots: [1, 2], limit: 100}
audits: {limit: 250}
with_scenes:
  model: {image_size: 154}
  scenes: {pictures: 8}
  stage1: {steps: 60, batch_size: 16}
  stage2:
    steps: 120
    optimizer: {lr: 2.0e-4, lr_scale: {projection: 12, attention_value: 12}}
  evaluate: {limit: 300}
  shapes: {limit: 50}
  audits: {limit: 150}
