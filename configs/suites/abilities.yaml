# The paper's three abilities, on generated tasks. --data is TASKS/test or TASKS/validation, from
# `mmicl tasks`.
runs:
  which_photograph: &table
    benchmark: table
    data: which_photograph.jsonl
    template: "{question}"
    show_options: false
  which_unseen: {<<: *table, data: which_unseen.jsonl}
  which_figure: {<<: *table, data: which_figure.jsonl}
  pairs: {benchmark: generated_pairs}
  checks: {benchmark: generated_checks}
  same: {<<: *table, data: same.jsonl}
  odd: {<<: *table, data: odd.jsonl}
  frames: {<<: *table, data: frames.jsonl}
  matrices: {benchmark: generated_matrices}
  photographs: {benchmark: fewshot, split: all, limit: 200}
  characters: {benchmark: fewshot, split: all, limit: 100}
  rule: {<<: *table, data: rule.jsonl, limit: 100}
  naming: {<<: *table, data: naming.jsonl, shots: 2, limit: 100}
tables:
  Reference:
    lines:
      Which photograph: {run: which_photograph}
      "Which photograph, unseen classes": {run: which_unseen}
      Which figure: {run: which_figure}
      Word order: {run: pairs, metric: group}
      Yes or no: {run: checks}
  Relations:
    lines:
      Same or different: {run: same}
      Odd one out: {run: odd}
      Order of frames: {run: frames}
      Matrices: {run: matrices}
  In context:
    lines:
      "Made-up labels, photographs": {run: photographs}
      "Made-up labels, characters": {run: characters}
      Hidden rule: {run: rule}
      "Names, unseen classes": {run: naming}
