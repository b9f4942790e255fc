extends: vicuna-7b-stage2
model: {extends: instructblip-vicuna-13b}
