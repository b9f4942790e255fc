# As `tiny`, with a decoder-only language model.
assemble:
  vision_config: {hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1, num_attention_heads: 2, patch_size: 8, initializer_range: 0.1}
  qformer_config: {vocab_size: 128, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 2, max_position_embeddings: 16}
  language_config: {model_type: llama, vocab_size: 259, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 2, initializer_range: 0.2}
  queries: 2
image_size: 32
max_tokens: 2048
