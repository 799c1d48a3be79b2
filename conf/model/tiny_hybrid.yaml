# The MLPs are narrower than `tiny`'s, so that both models have about the same number of parameters.
defaults:
  - hybrid
  - _self_

num_layers: 4
hidden_size: 128
ffn_hidden_size: 304
num_attention_heads: 4
num_query_groups: 2
