# @package _global_
# 1.2 billion parameters on 25 billion tokens of data.path.
defaults:
  - override /model: llama_1b
  - override /data: own

train:
  steps: 24000
  global_batch_size: 256
  micro_batch_size: 2
  seq_length: 4096
optim:
  lr: 4e-4
  warmup_steps: 1000
