extends: xl-stage2
model: instructblip-xxl
