extends: paper-xl
model: instructblip-xxl
stage2: {config: xxl-stage2}
