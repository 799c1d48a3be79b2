# A hybrid of the size of `llama_1b`.
defaults:
  - hybrid
  - _self_

num_layers: 16
hidden_size: 2048
ffn_hidden_size: 6656
num_attention_heads: 16
num_query_groups: 4
rotary_base: 1000000
vocab_size: 128256
