# From class folders to a chat model that learns new classes from its context, with the proof.
kind: teach
model: smolvlm
class_split: {always: true}
sources:
  classes: {path: .}
  questions: {path: ., kind: class_questions}
tuning:
  config: lora
  model:
    lora: {rank: 16, alpha: 32, targets: [attention], depth: 0.73}
  loss_on: repeated
  batch_size: 2
  group_by_length: false
  optimizer: {lr: 8.0e-4, betas: [0.9, 0.99]}
  validation: {every: 100, episodes: 32}
  save_every: 25
# The skill is cheap to learn on small images, and carries over to the model's own resolution.
phases:
  pairs:
    steps: 90
    data: {classes: 1}
    ways: 2
    shots: 3
    resolution: 256
    images_per_class: 12
    train: {optimizer: {schedule: constant}}
  small:
    steps: 300
    data: {classes: 0.95, questions: 0.05}
    ways: 4
    shots: 2
    resolution: 256
    images_per_class: 12
  native:
    steps: 170
    data: {classes: 0.95, questions: 0.05}
    ways: 4
    shots: 2
    images_per_class: 5
  # With so little replay the model loses ordinary questions, and a short phase brings them back.
  recall:
    steps: 40
    data: {classes: 1, questions: 5}
    ways: 4
    shots: 2
    images_per_class: 5
    train: {batch_size: 6, optimizer: {lr: 2.0e-4}}
evaluate: {ways: 5, shots: 1, limit: 400}
controls: {block: 5}
curves:
  shots: {shots: [1, 2, 4], limit: 100, block: 5}
  ways: {ways: [2, 5, 10], limit: 100, block: 5}
retention: {limit: 240, answer_by: generation}
