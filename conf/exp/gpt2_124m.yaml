# @package _global_
# GPT-2's smallest model and its tokenizer, on 10 billion tokens of data.path.
defaults:
  - override /model: gpt2_124m
  - override /data: own

data:
  tokenizer: openai-community/gpt2
train:
  steps: 19000
  global_batch_size: 512
  micro_batch_size: 16
  seq_length: 1024
optim:
  lr: 6e-4
  warmup_steps: 700
