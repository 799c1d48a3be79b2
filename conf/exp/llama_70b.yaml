# @package _global_
# 71 billion parameters on 1.5 trillion tokens of data.path, laid out for 512 GPUs of 80 GB. `shardwright plan` finds others.
# docs/configuration.md says where it follows Llama 3's recipe. It takes the corpus's tokenizer, since Llama 3's is gated.
defaults:
  - override /model: llama_70b
  - override /data: own

model:
  reset_attention_mask: true
parallel:
  tensor: 4
  sequence: true
  pipeline: 4
  virtual_pipeline: 4
  context: 2
train:
  steps: 175000
  global_batch_size: 1024
  micro_batch_size: 1
  seq_length: 8192
optim:
  lr: 1.5e-4
  warmup_steps: 2000
eval:
  every: 500
checkpoint:
  every: 500
  milestone_every: 25000
