# A longer curriculum, on many classes and on rules, proved on domains that it never trains on.
# --data holds tiny_imagenet, cifar100 and omniglot, a list of the classes that the test shares
# with them, and the folders of the suite `in-context`.
extends: teach
class_split: {always: true}
rules: {}
sources:
  classes: &photos
    path: tiny_imagenet
    leave_out: overlap-with-caltech101.txt
    class_split: {validation: 0.06, test: 0}
  cifar100: {<<: *photos, path: cifar100}
  omniglot: {path: omniglot, class_split: {validation: 0, test: 0}}
  questions: {<<: *photos, kind: class_questions}
  operator: {rules: operator_steps}
  clock: {rules: clock_steps}
  outlier: {rules: outlier_steps}
  counting: {rules: counting_steps}
  same: {rules: same_steps}
tuning:
  model:
    lora: {targets: [attention, mlp]}
  batch_size: 4
  optimizer: {lr: 6.0e-4}
  validation: {every: 200, episodes: 64}
  save_every: 50
phases:
  pairs: {steps: 100, shots: [1, 2, 3]}
  small:
    steps: 400
    data: {classes: 8, cifar100: 4, omniglot: 3, questions: 1}
    ways: [3, 4, 5]
    shots: [1, 2, 3, 4]
    max_demonstrations: 16
    train: {optimizer: {schedule: constant}}
  native: null
  recall: null
  # A rule is easier to learn in two steps, naming it and following it, which these tables mix in.
  # The budget of two cores is small, so most episodes go to two of the tasks.
  rules:
    steps: 750
    data:
      {classes: 0.8, cifar100: 0.4, omniglot: 0.4, questions: 0.4,
       operator: 6, clock: 8, outlier: 0.4, counting: 0.4, same: 0.4}
    ways: [3, 4, 5]
    shots: [1, 2, 3, 4]
    max_demonstrations: 16
    resolution: 256
    images_per_class: 12
    train: {batch_size: 8, loss_on: all}
  # The rules cost accuracy on classes, and this phase replays those with ordinary questions.
  ordinary:
    steps: 120
    data: {classes: 4, cifar100: 1.5, omniglot: 1.5, operator: 1.5, clock: 2, questions: 3}
    ways: [4, 5]
    shots: [2, 3]
    resolution: 256
    images_per_class: 12
    train: {batch_size: 6, optimizer: {lr: 4.0e-4}}
test: caltech101
evaluate: {split: all}
suite: {config: in-context}
