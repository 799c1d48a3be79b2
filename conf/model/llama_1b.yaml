# The shape of Llama 3.2 1B.
defaults:
  - llama
  - _self_

num_layers: 16
hidden_size: 2048
ffn_hidden_size: 8192
num_attention_heads: 32
num_query_groups: 8
rotary_base: 500000
vocab_size: 128256
