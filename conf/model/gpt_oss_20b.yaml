# The shape of gpt-oss-20b. The weight of the balancing loss is ours.
defaults:
  - llama
  - _self_

num_layers: 24
hidden_size: 2880
ffn_hidden_size: 2880
num_attention_heads: 64
num_query_groups: 8
kv_channels: 64
bias: true
activation: clamped-swiglu
attention_sinks: true
sliding_window: 128
global_layer_every: 2
rotary_base: 150000
rotary_scaling_type: yarn
rotary_scaling_factor: 32
rotary_original_max_positions: 4096
rotary_truncate: false
num_moe_experts: 32
moe_top_k: 4
moe_router: softmax
moe_router_bias: true
moe_renormalize: true
moe_aux_loss_coeff: 0.001
share_embeddings_and_output_weights: false
vocab_size: 201088
