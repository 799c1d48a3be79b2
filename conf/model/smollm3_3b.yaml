# The shape of SmolLM3 3B, in which every fourth layer has no RoPE.
defaults:
  - llama
  - _self_

num_layers: 36
hidden_size: 2048
ffn_hidden_size: 11008
num_attention_heads: 16
num_query_groups: 4
layernorm_epsilon: 1e-6
rotary_base: 5000000
global_layer_every: 4
no_rope_layers: global
vocab_size: 128256
