# @package _global_
# 8 billion parameters on 168 billion tokens of data.path.
defaults:
  - override /model: llama_8b
  - override /parallel: tensor_sequence
  - override /data: own

train:
  steps: 40000
  global_batch_size: 1024
  micro_batch_size: 1
  seq_length: 4096
optim:
  lr: 3e-4
  warmup_steps: 2000
eval:
  every: 500
checkpoint:
  every: 500
