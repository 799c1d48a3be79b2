# The shape of Llama 3 8B.
defaults:
  - llama
  - _self_

num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
num_query_groups: 8
rotary_base: 500000
vocab_size: 128256
share_embeddings_and_output_weights: false
