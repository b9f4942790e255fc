# One model that takes labels, rules and what to read from its demonstrations. --data holds the
# class folders `caltech101`, and may hold `receipts`, on which reading is tested but never trained.
extends: teach
rules: {images: 160, held_out: 60}
documents: {images: 300, held_out: 45}
sources:
  classes: {path: caltech101}
  questions: {path: caltech101}
  # A rule is easier to learn in two steps, naming it and following it, which these tables mix in.
  operator: {rules: operator_steps}
  clock: {rules: clock_steps}
  outlier: {rules: outlier_steps}
  counting: {rules: counting_steps}
  same: {rules: same_steps}
  documents: {documents: train}
tuning:
  model: {tiling: auto} # One tile for a photograph, and several for a document.
  loss_on: later
# After `pairs` and `small`, each phase adds a skill and replays the earlier ones.
phases:
  native: null
  recall: null
  # Two cores can teach about one rule, so most episodes go to the one that this model sees best.
  rules:
    steps: 320
    data:
      {operator: 12, clock: 1, outlier: 1, counting: 1, same: 1, classes: 1, questions: 0.2}
    ways: 4
    shots: 2
    resolution: 256
    images_per_class: 12
    train: {batch_size: 8, optimizer: {lr: 6.0e-4}, validation: {every: 200}}
  large:
    steps: 130
    data: {classes: 0.65, operator: 0.3, questions: 0.05}
    ways: 4
    shots: 2
    images_per_class: 5
    train: {batch_size: 3, validation: {every: 200}}
  # A step's loss is a mean over tokens, in which a document's hundred would drown a label's few.
  # So a step is one episode. Reading is learnt on two tiles along, and carries over to three.
  reading:
    steps: 640
    resolution: 1024
    data: {documents: 0.75, classes: 0.11, operator: 0.1, questions: 0.04}
    ways: 4
    shots: 2
    images_per_class: 5
    train: {batch_size: 1, optimizer: {lr: 5.0e-4}, validation: {every: 400}, save_every: 100}
  review:
    steps: 220
    data: {documents: 2, classes: 3, operator: 2, questions: 6}
    ways: 4
    shots: 2
    images_per_class: 5
    train: {batch_size: 2, optimizer: {lr: 1.5e-4}, validation: {every: 400}}
test: caltech101
controls: {limit: 200}
curves: {shots: null, ways: null}
retention: {limit: 160}
suite: {config: broad}
