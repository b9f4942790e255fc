# Random weights and a byte-level tokenizer: needs no download. For tests and for trying a pipeline.
assemble:
  vision_config: {hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1, num_attention_heads: 2, patch_size: 8, initializer_range: 0.1}
  qformer_config: {vocab_size: 128, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 2, max_position_embeddings: 16}
  language_config: {model_type: t5, vocab_size: 288, d_model: 32, d_kv: 16, d_ff: 64, num_layers: 2, num_heads: 2, feed_forward_proj: gated-gelu, tie_word_embeddings: false, decoder_start_token_id: 0, dropout_rate: 0.0}
  queries: 2
image_size: 32
max_tokens: 2048
