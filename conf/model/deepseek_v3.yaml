# The shape of DeepSeek-V3. The defaults of MLA's options are its sizes.
defaults:
  - llama
  - _self_

num_layers: 61
hidden_size: 7168
ffn_hidden_size: 18432
num_attention_heads: 128
attention: mla
layernorm_epsilon: 1e-6
rotary_scaling_type: yarn
rotary_scaling_factor: 40
rotary_original_max_positions: 4096
rotary_mscale: 1
rotary_mscale_all_dim: 1
num_moe_experts: 256
moe_dense_layers: 3
moe_ffn_hidden_size: 2048
moe_shared_experts: 1
moe_top_k: 8
moe_groups: 8
moe_top_groups: 4
moe_router: sigmoid
moe_renormalize: true
moe_scaling_factor: 2.5
moe_expert_bias: true
mtp_num_layers: 1
share_embeddings_and_output_weights: false
vocab_size: 129280
