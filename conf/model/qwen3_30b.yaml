# The shape of Qwen3-30B-A3B.
defaults:
  - llama
  - _self_

num_layers: 48
hidden_size: 2048
ffn_hidden_size: 6144
num_attention_heads: 32
num_query_groups: 4
kv_channels: 128
qk_layernorm: true
layernorm_epsilon: 1e-6
rotary_base: 1000000
num_moe_experts: 128
moe_top_k: 8
moe_ffn_hidden_size: 768
moe_router: softmax
moe_renormalize: true
moe_aux_loss_coeff: 0.001
share_embeddings_and_output_weights: false
vocab_size: 151936
