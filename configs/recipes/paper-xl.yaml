# The MMICL paper at its published size, from raw data to its tables. --data holds the folders that
# the presets `mic` and `paper` name. As in the paper's scripts, InstructBLIP is Stage I.
kind: study
model: instructblip-xl
episodes: {config: mic, episodes: 580000}
stage2: {config: xl-stage2, model: {qformer_text: none}}
evaluate: {config: paper}
arms:
  full: {}
