# The shape of Qwen3-Next-80B-A3B: three layers of Gated DeltaNet, and then one of gated attention.
defaults:
  - qwen3_5_35b
  - _self_

num_layers: 48
ffn_hidden_size: 5120
num_moe_experts: 512
moe_top_k: 10
vocab_size: 151936
