# The shape of Qwen3.5-35B-A3B's text model, which has MoE with a gated shared expert in every layer.
defaults:
  - qwen3_5_9b
  - _self_

num_layers: 40
hidden_size: 2048
ffn_hidden_size: 512
num_query_groups: 2
num_moe_experts: 256
moe_top_k: 8
moe_ffn_hidden_size: 512
moe_shared_experts: 1
moe_shared_expert_gate: true
moe_router: softmax
moe_renormalize: true
moe_aux_loss_coeff: 0.001
