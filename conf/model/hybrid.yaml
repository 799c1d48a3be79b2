# Qwen3.5's architecture: three layers of Gated DeltaNet, and then one of gated attention.
# A preset or the command line gives the sizes. The heads of both mixers follow the model's own.
defaults:
  - llama
  - _self_

layer_pattern:
  - attention: gated_delta_net
    repeat: 3
  - attention: gqa
attention_output_gate: true
qk_layernorm: true
normalization: rmsnorm1p
layernorm_epsilon: 1e-6
rotary_percentage: 0.25
