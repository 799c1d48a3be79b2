# @package _global_
# The RETRO paper's smallest size, on 21 billion tokens of data.path. Build retrieval.path with `shardwright neighbors`.
defaults:
  - override /model: retro_172m
  - override /data: own

train:
  steps: 40000
  global_batch_size: 256
  micro_batch_size: 4
  seq_length: 2048
optim:
  lr: 2e-4
  warmup_steps: 750
