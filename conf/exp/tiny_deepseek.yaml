# @package _global_
# DeepSeek-V3's design at a tiny size, with MLA, grouped experts and MTP: a few minutes on two CPU cores.
defaults:
  - override /model: tiny_deepseek

train:
  steps: 600
  global_batch_size: 8
  seq_length: 128
optim:
  lr: 2e-3
  warmup_steps: 50
eval:
  every: 300
checkpoint:
  every: 300
