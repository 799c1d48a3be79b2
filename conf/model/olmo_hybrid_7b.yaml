# The shape of OLMo Hybrid 7B: three pre-norm layers of Gated DeltaNet, and then one of OLMo 2's.
defaults:
  - olmo2_7b
  - _self_

hidden_size: 3840
num_attention_heads: 30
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
