# A true InstructBLIP that trains on a laptop's CPU.
assemble:
  vision: facebook/dinov2-small
  language: google/flan-t5-small
  language_config: {dropout_rate: 0.0}
  qformer_config:
    vocab_size: 128
    max_position_embeddings: 16
    hidden_size: 384
    intermediate_size: 768
    num_hidden_layers: 1
    num_attention_heads: 6
    cross_attention_frequency: 1
    hidden_dropout_prob: 0.0
    attention_probs_dropout_prob: 0.0
  queries: 2
image_size: 196
image_mean: [0.485, 0.456, 0.406]
image_std: [0.229, 0.224, 0.225]
slot_id: 32100
max_tokens: 1024
