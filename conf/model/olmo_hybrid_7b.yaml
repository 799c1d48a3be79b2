# The shape of OLMo Hybrid 7B: three pre-norm layers of Gated DeltaNet, and then one of OLMo 2's without positions.
defaults:
  - llama
  - _self_

num_layers: 32
hidden_size: 3840
ffn_hidden_size: 11008
layer_pattern:
  - attention: gated_delta_net
    transformer_block_type: pre_ln
    options:
      num_key_heads: 30
      num_value_heads: 30
      key_head_dim: 96
      value_head_dim: 192
      allow_negative_eigenvalues: true
      norm_epsilon: 1e-5
    repeat: 3
  - attention: gqa
num_attention_heads: 30
transformer_block_type: reordered_norm
position_embedding_type: none
qk_layernorm: true
qk_layernorm_across_heads: true
layernorm_epsilon: 1e-6
share_embeddings_and_output_weights: false
vocab_size: 100352
