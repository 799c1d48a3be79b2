# @package _global_
# 47 billion parameters, 13 billion of them active, on 168 billion tokens of data.path. It takes 64 GPUs or a multiple.
# Mixtral's recipe is not published. Unlike that model, this has sequences of 4,096 and the corpus's tokenizer.
defaults:
  - override /model: mistral_7b
  - override /moe: mixtral
  - override /data: own

parallel:
  tensor: 2
  sequence: true
  pipeline: 2
  virtual_pipeline: 2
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
