# Reading and rules by example. --data holds `documents` from `mmicl documents`, `rules` from
# `mmicl rules`, and `receipts`: real ones, as train and test tables whose answers have the keys
# company, date, address and total. Absent ones are shown as not run.
runs:
  documents: {benchmark: table, data: documents/test.jsonl}
  receipts_random: &receipts {benchmark: table, data: receipts, shots: 2}
  receipts_retrieved: &retrieved {<<: *receipts, selection: rices}
  receipts_renamed:
    <<: *retrieved
    benchmark: other_keys
    limit: 30
    fields: [company, date, address, total]
    keys: [vendor, issued_on, premises, payable]
  receipts_fewer: {<<: *retrieved, benchmark: other_keys, limit: 30, fields: [total, company]}
  operator: &rule {benchmark: generated_rules, data: rules/test/operator.jsonl}
  clock: {<<: *rule, data: rules/test/clock.jsonl}
  outlier: {<<: *rule, data: rules/test/outlier.jsonl}
  counting: {<<: *rule, data: rules/test/counting.jsonl}
  same: {<<: *rule, data: rules/test/same.jsonl}
  operator_control: {<<: *rule, demonstration_images: false}
tables:
  Fields of generated documents, by unseen keys:
    lines:
      All: &generated {run: documents, metric: fields}
      After a document of the same issuer: {<<: *generated, category: own issuer}
      After one of a namesake: {<<: *generated, category: namesake}
      After those of other issuers: {<<: *generated, category: other issuers}
  Fields of real receipts:
    lines:
      Two random examples: {run: receipts_random, metric: fields}
      Two retrieved examples: {run: receipts_retrieved, metric: fields}
      Retrieved, by other keys: {run: receipts_renamed, metric: fields}
      Retrieved, two fields in another order: {run: receipts_fewer, metric: fields}
  Hidden rules:
    lines:
      Operator induction: {run: operator}
      Operator induction, without the demonstrations' images: {run: operator_control}
      Clock arithmetic: {run: clock}
      Outlier detection: {run: outlier}
      Counting: {run: counting}
      Same or different: {run: same}
