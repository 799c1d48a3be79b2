defaults:
  - llama
  - _self_

num_layers: 4
hidden_size: 128
ffn_hidden_size: 384
num_attention_heads: 4
num_query_groups: 2
