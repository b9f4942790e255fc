# Stage I for the preset `abilities`. Give root=TASKS/train, from `mmicl tasks`.
mix: weight
episodes: 9600
shots: 0
sources:
  photographs: &named
    kind: class_folders
    path: photographs
    class_split: {validation: 0, test: 0}
    task: caption
    weight: 48
  characters: {<<: *named, path: characters, weight: 14}
  figures: {kind: table, path: figure_captions.jsonl, task: caption, weight: 22}
  pairs: {kind: table, path: pair_captions.jsonl, task: caption, weight: 16}
