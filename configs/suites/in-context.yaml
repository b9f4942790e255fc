# What a model takes from its demonstrations, and what it has kept. --data holds class folders by
# these names, and `rules` from `mmicl rules --out DATA/rules`. Absent ones are shown as not run.
# Every class is asked, so leave out any folder that the model was trained on.
runs:
  caltech101: &domain
    {benchmark: fewshot, split: all, ways: 5, shots: [1, 4], limit: 300, block: 5}
  grocery: *domain
  sign_digits: *domain
  fashion_mnist: *domain
  mednist: *domain
  operator: &rule {benchmark: generated_rules, data: rules/test/operator.jsonl}
  clock: {<<: *rule, data: rules/test/clock.jsonl}
  outlier: {<<: *rule, data: rules/test/outlier.jsonl}
  counting: {<<: *rule, data: rules/test/counting.jsonl}
  same: {<<: *rule, data: rules/test/same.jsonl}
  operator_control: &control {<<: *rule, demonstration_images: false}
  clock_control: {<<: *control, data: rules/test/clock.jsonl}
  outlier_control: {<<: *control, data: rules/test/outlier.jsonl}
  counting_control: {<<: *control, data: rules/test/counting.jsonl}
  same_control: {<<: *control, data: rules/test/same.jsonl}
  class_questions: {data: caltech101, limit: 240, answer_by: generation}
  scienceqa: {pictured: true, limit: 240}
tables:
  Unseen domains, 5-way 1-shot:
    lines:
      Caltech-101: {run: caltech101, shots: 1}
      Caltech-101, nearest neighbour: {run: caltech101, shots: 1, metric: nearest_neighbour}
      Grocery: {run: grocery, shots: 1}
      Grocery, nearest neighbour: {run: grocery, shots: 1, metric: nearest_neighbour}
      Sign digits: {run: sign_digits, shots: 1}
      Sign digits, nearest neighbour: {run: sign_digits, shots: 1, metric: nearest_neighbour}
      Fashion-MNIST: {run: fashion_mnist, shots: 1}
      Fashion-MNIST, nearest neighbour: {run: fashion_mnist, shots: 1, metric: nearest_neighbour}
      MedNIST: {run: mednist, shots: 1}
      MedNIST, nearest neighbour: {run: mednist, shots: 1, metric: nearest_neighbour}
  Unseen domains, 5-way 4-shot:
    lines:
      Caltech-101: {run: caltech101}
      Caltech-101, nearest neighbour: {run: caltech101, metric: nearest_neighbour}
      Grocery: {run: grocery}
      Grocery, nearest neighbour: {run: grocery, metric: nearest_neighbour}
      Sign digits: {run: sign_digits}
      Sign digits, nearest neighbour: {run: sign_digits, metric: nearest_neighbour}
      Fashion-MNIST: {run: fashion_mnist}
      Fashion-MNIST, nearest neighbour: {run: fashion_mnist, metric: nearest_neighbour}
      MedNIST: {run: mednist}
      MedNIST, nearest neighbour: {run: mednist, metric: nearest_neighbour}
  Hidden rules:
    lines:
      Operator induction: {run: operator}
      Operator induction, without the demonstrations' images: {run: operator_control}
      Clock arithmetic: {run: clock}
      Clock arithmetic, without the demonstrations' images: {run: clock_control}
      Outlier detection: {run: outlier}
      Outlier detection, without the demonstrations' images: {run: outlier_control}
      Counting: {run: counting}
      Counting, without the demonstrations' images: {run: counting_control}
      Same or different: {run: same}
      Same or different, without the demonstrations' images: {run: same_control}
  Ordinary questions:
    lines:
      Names of Caltech-101 classes: {run: class_questions}
      ScienceQA: {run: scienceqa}
