# @package _global_
# 30.5 billion parameters, 3.3 billion of them active, on 168 billion tokens of data.path. It takes 64 GPUs or a multiple.
# The model is Qwen3-30B-A3B's. The batch size and the learning rate are ours, and it takes the corpus's tokenizer.
defaults:
  - override /model: qwen3_30b
  - override /data: own

parallel:
  pipeline: 2
  expert: 8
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
  milestone_every: 5000
