# @package _global_
# A Llama-style model of a million parameters: a few minutes on two CPU cores.
defaults:
  - override /model: tiny

train:
  steps: 1500
  global_batch_size: 8
  seq_length: 128
optim:
  lr: 2e-3
  warmup_steps: 50
eval:
  every: 500
checkpoint:
  every: 500
