extends: xl-stage2
model: {extends: instructblip-xxl}
