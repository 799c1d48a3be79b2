# The shape of GLM-4.5-Air, which has 106 billion parameters.
defaults:
  - llama
  - _self_

num_layers: 46
hidden_size: 4096
ffn_hidden_size: 10944
num_attention_heads: 96
num_query_groups: 8
kv_channels: 128
qkv_bias: true
rotary_base: 1000000
rotary_percentage: 0.5
num_moe_experts: 128
moe_dense_layers: 1
moe_ffn_hidden_size: 1408
moe_shared_experts: 1
moe_top_k: 8
moe_router: sigmoid
moe_renormalize: true
moe_expert_bias: true
mtp_num_layers: 1
share_embeddings_and_output_weights: false
vocab_size: 151552
