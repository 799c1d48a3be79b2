# The shape of OLMo 3 7B: three layers with a window, and then one with full attention. Only that one has YaRN.
defaults:
  - olmo2_7b
  - _self_

sliding_window: 4096
global_layer_every: 4
local_rotary_base: 500000
rotary_scaling_type: yarn
rotary_scaling_factor: 8
rotary_original_max_positions: 8192
vocab_size: 100278
