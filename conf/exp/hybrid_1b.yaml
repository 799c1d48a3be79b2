# @package _global_
# 1.2 billion parameters on 25 billion tokens of data.path, with linear attention and Muon.
# docs/hybrids.md says where the recipe comes from. It takes the corpus's tokenizer.
defaults:
  - override /model: hybrid_1b
  - override /data: own

model:
  reset_attention_mask: true
train:
  steps: 24000
  global_batch_size: 128
  micro_batch_size: 2
  seq_length: 8192
optim:
  name: muon
  lr: 1e-3
  schedule: wsd
  min_lr_ratio: 0
  warmup_steps: 500
  decay_embeddings: false
  z_loss: 1e-5
checkpoint:
  milestone_every: 6000
