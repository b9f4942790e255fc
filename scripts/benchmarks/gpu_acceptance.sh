#!/usr/bin/env bash
# What only a GPU can show: scripts/benchmarks/gpu_acceptance.sh CLASS_FOLDERS OUT [MODEL]
# MODEL is a preset with real weights. Run it from an activated environment.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}") data=$1 out=$2 model=${3:-instructblip-xl}

python "$here/training.py" "$data" --photographs "${PHOTOGRAPHS:-512}" \
  "model=${TIMED_MODEL:-$here/xl-random.yaml}" micro_batch_size=8

mmicl build "$data" --out "$out/data" ways=3 labels=made_up
job=(--config stage2 "model=$model" "data=$out/data" steps=40 micro_batch_size=4 precision=bf16)
for zero in zero1 zero2 zero2-offload zero3 zero3-offload; do
  mmicl train "${job[@]}" "deepspeed=$zero" "out=$out/$zero"
done

mmicl train "${job[@]}" deepspeed=zero3 "out=$out/resumed" &
until [ -s "$out/resumed/metrics.jsonl" ]; do kill -0 $!; sleep 0.1; done
kill -TERM $!
wait $! || [ $? -eq 143 ]
mmicl train "${job[@]}" deepspeed=zero2 "out=$out/resumed"
mmicl export "$out/resumed" --out "$out/export"

python - "$out" <<'PYTHON'
import json, pathlib, sys

means = {}
for log in sorted(pathlib.Path(sys.argv[1]).glob("*/metrics.jsonl")):
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    means[log.parent.name] = sum(step["loss"] for step in steps) / len(steps)
    print(f"{log.parent.name:<16}mean loss {means[log.parent.name]:.4f}, {steps[-1]['peak_memory_gb']} GB")
sys.exit("The runs disagree by over 5%." if max(means.values()) > 1.05 * min(means.values()) else 0)
PYTHON
