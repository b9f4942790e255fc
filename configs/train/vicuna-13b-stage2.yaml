extends: vicuna-7b-stage2
model: instructblip-vicuna-13b
