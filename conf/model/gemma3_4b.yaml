# The shape of Gemma 3 4B's text model: five layers with a window, and then one with full attention.
defaults:
  - llama
  - _self_

num_layers: 34
hidden_size: 2560
ffn_hidden_size: 10240
num_attention_heads: 8
num_query_groups: 4
kv_channels: 256
transformer_block_type: sandwich_norm
normalization: rmsnorm1p
layernorm_epsilon: 1e-6
activation: geglu
openai_gelu: true
qk_layernorm: true
scale_embedding: true
sliding_window: 1024
global_layer_every: 6
local_rotary_base: 10000
rotary_base: 1000000
rotary_scaling_type: linear
rotary_scaling_factor: 8
vocab_size: 262208
