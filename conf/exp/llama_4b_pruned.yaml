# @package _global_
# 4.5 billion parameters, pruned from a Llama 8B and distilled from it on 94 billion tokens of data.path.
# The shape and the tokens are those of NVIDIA's Llama-3.1-Minitron-4B-Width. Llama 3.1 is gated, so set HF_TOKEN.
defaults:
  - override /data: own

recipe: prune
init_from: meta-llama/Llama-3.1-8B
recipe_options:
  kl_weight: 1.0
  calibration_samples: 128

model:
  hidden_size: 3072
  ffn_hidden_size: 9216
  reset_attention_mask: true
parallel:
  shard: full
train:
  steps: 10000
  global_batch_size: 1152
  micro_batch_size: 1
  seq_length: 8192
optim:
  lr: 1e-4
  warmup_steps: 40
eval:
  every: 250
checkpoint:
  every: 250
