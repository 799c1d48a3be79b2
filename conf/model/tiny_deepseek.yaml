defaults:
  - llama
  - _self_

num_layers: 3
hidden_size: 128
ffn_hidden_size: 384
num_attention_heads: 4
attention: mla
options:
  q_lora_rank: 64
  kv_lora_rank: 32
  qk_nope_head_dim: 16
  qk_rope_head_dim: 16
  v_head_dim: 32
num_moe_experts: 8
moe_dense_layers: 1
moe_ffn_hidden_size: 96
moe_shared_experts: 1
moe_top_k: 2
moe_groups: 4
moe_top_groups: 2
moe_router: sigmoid
moe_renormalize: true
moe_scaling_factor: 2.5
moe_expert_bias: true
mtp_num_layers: 1
