# InstructBLIP-XL's sizes with random weights, for timing where the real ones are not at hand.
assemble:
  qformer_config: {vocab_size: 30523}
  language_config: {model_type: t5, vocab_size: 32128, d_model: 2048, d_kv: 64, d_ff: 5120, num_layers: 24, num_heads: 32, feed_forward_proj: gated-gelu, tie_word_embeddings: false, decoder_start_token_id: 0}
slot_id: 32100
