# The shape of OLMo 2 7B.
defaults:
  - llama
  - _self_

num_layers: 32
hidden_size: 4096
ffn_hidden_size: 11008
num_attention_heads: 32
transformer_block_type: reordered_norm
qk_layernorm: true
qk_layernorm_across_heads: true
layernorm_epsilon: 1e-6
rotary_base: 500000
share_embeddings_and_output_weights: false
vocab_size: 100352
