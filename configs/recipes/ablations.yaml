# One small model with the paper's three abilities, and which parts of the method it needs.
# --data holds caltech101, omniglot and coco_mini.
kind: study
model: small
tasks: {}
captions: {config: abilities-captions}
episodes: {config: abilities}
stage1: {config: small-stage1, steps: 300}
stage2: {config: small-stage2, steps: 400}
evaluate: {config: abilities}
audits: [which_photograph, odd, photographs]
arms:
  full: {seeds: 3}
  stage1: {stage2: null, paper: lower}
  no-declarations: {paper: lower, episodes: {declarations: false}, evaluate: {declarations: false}}
  no-interconnected:
    paper: lower
    episodes:
      interconnected: false
      sources: {same: null, odd: null, frames: null, matrices: null}
  no-context:
    paper: lower
    # Without demonstrations nothing reveals the rule, and classes get their real names.
    episodes: {in_context: false, sources: {rule: null}}
  none:
    seeds: 3
    paper: lower
    episodes:
      declarations: false
      interconnected: false
      in_context: false
      sources: {same: null, odd: null, frames: null, matrices: null, rule: null}
    evaluate: {declarations: false}
  lora:
    stage2:
      model: {lora: {rank: 16}}
      trainable: [projection, lora]
      optimizer: {lr: 1.0e-3, lr_scale: {projection: 6, attention_value: null}}
  query-only:
    stage2:
      trainable: [projection, self_attention_query]
      optimizer: {lr_scale: {attention_value: null}}
  retrieved:
    episodes: {selection: rices}
    evaluate: {runs: {naming: {selection: rices}}}
