# The shape of Kimi Linear 48B-A3B. Every fourth layer and the last have MLA without positions, and the others KDA.
defaults:
  - llama
  - _self_

num_layers: 27
hidden_size: 2304
ffn_hidden_size: 9216
num_attention_heads: 32
attention: mla
options: {q_lora_rank: null}
position_embedding_type: none
layer_pattern:
  - &three_of_kda {attention: kda, options: {num_heads: 32, head_dim: 128}, repeat: 3}
  - &mla {attention: mla}
  - *three_of_kda
  - *mla
  - *three_of_kda
  - *mla
  - *three_of_kda
  - *mla
  - *three_of_kda
  - *mla
  - *three_of_kda
  - *mla
  - {attention: kda, options: {num_heads: 32, head_dim: 128}, repeat: 2}
  - *mla
num_moe_experts: 256
moe_dense_layers: 1
moe_ffn_hidden_size: 1024
moe_shared_experts: 1
moe_top_k: 8
moe_router: sigmoid
moe_renormalize: true
moe_scaling_factor: 2.446
moe_expert_bias: true
share_embeddings_and_output_weights: false
vocab_size: 163840
