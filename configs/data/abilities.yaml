# References, relations and learning from context. Give root=TASKS/train, from `mmicl tasks`.
mix: weight
episodes: 6400
shots: 0
sources:
  which_photograph: {kind: table, path: which_photograph.jsonl, task: verbatim, weight: 15}
  which_figure: {kind: table, path: which_figure.jsonl, task: verbatim, weight: 7}
  pairs: {kind: table, path: pairs.jsonl, task: verbatim, weight: 5}
  checks: {kind: table, path: checks.jsonl, task: verbatim, weight: 4}
  crops: {kind: coco_instances, path: coco, splits: train, limit: 300, weight: 1}
  same: {kind: table, path: same.jsonl, task: verbatim, weight: 8}
  odd: {kind: table, path: odd.jsonl, task: verbatim, weight: 16}
  frames: {kind: table, path: frames.jsonl, task: verbatim, weight: 6}
  matrices: {kind: table, path: matrices.jsonl, task: verbatim, weight: 5}
  naming: {kind: table, path: naming.jsonl, task: verbatim, shots: [0, 2], weight: 3}
  rule: {kind: table, path: rule.jsonl, task: verbatim, weight: 7}
  photographs: &made_up
    kind: class_folders
    path: photographs
    class_split: {validation: 0, test: 0}
    labels: made_up
    ways: [2, 3, 4, 5]
    shots: [1, 1, 1, 2, 3]
    max_demonstrations: 9
    weight: 18
  characters: {<<: *made_up, path: characters, weight: 5}
