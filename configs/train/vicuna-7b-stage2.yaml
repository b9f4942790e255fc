extends: xl-stage2
model: {extends: instructblip-vicuna-7b}
trainable: [projection, attention_query, attention_value, embeddings]
optimizer: {lr: 5.0e-5}
